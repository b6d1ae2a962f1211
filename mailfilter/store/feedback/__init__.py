"""Feedback persistence: the database, and the memory-mapped lookup file derived from it."""
