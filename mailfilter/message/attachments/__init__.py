"""Parsers for the file formats in which mail carries text and other files. `extraction` is the entry point."""
