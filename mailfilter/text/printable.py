"""Escapes mail text for display, so that it cannot inject terminal control sequences or forge a line. Never raises."""


def escape_unprintable(text: str) -> str:
    """Replace the control, bidirectional and other unprintable characters in `text` with backslash escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in "\u3000\xa0" else ascii(char)[1:-1] for char in text)
