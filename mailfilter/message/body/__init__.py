"""Text and link extraction from body parts."""
