"""Turns a verdict into a Decision, by allowlists, blocklists, mail direction and the settings."""
