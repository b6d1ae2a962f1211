"""Header parsing and editing."""
