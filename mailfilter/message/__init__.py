"""Parsing of raw mail into a ParsedMessage, and header editing. This package does no I/O."""
