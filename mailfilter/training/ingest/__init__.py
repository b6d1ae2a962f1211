"""Reads training examples from mail sources."""
