"""Extracts the text that a mail client shows of a calendar invitation (RFC 5545). Never raises.

The icalendar library rejects malformed files that clients show, and takes 0.1 s to import.
"""

import re
from itertools import islice

_MAX_PROPERTY_COUNT = 50
_PARAMETERS_AND_VALUE = rb'(?=[;:])(?:[^:"\n]++|"[^"\n]*+")*+:(.*)'
_HTML_PROPERTY_PATTERN = re.compile(rb"\nX-ALT-DESC" + _PARAMETERS_AND_VALUE, re.I)
_DISPLAYED_PROPERTY_PATTERN = re.compile(
    rb"\n(?:SUMMARY|DESCRIPTION|LOCATION|COMMENT|URL|ATTACH(?![^:\n]{0,200}BASE64))" + _PARAMETERS_AND_VALUE,
    re.I,
)


def extract_calendar_text(data: bytes) -> bytes:
    return _extract_values(data, _DISPLAYED_PROPERTY_PATTERN)


def extract_calendar_html(data: bytes) -> bytes:
    """Return the HTML descriptions, which Outlook shows instead of DESCRIPTION."""
    return _extract_values(data, _HTML_PROPERTY_PATTERN)


def _extract_values(data: bytes, pattern: re.Pattern[bytes]) -> bytes:
    """Return the values that `pattern` matches. Lines are unfolded as bytes, because a fold may split a character."""
    for fold in (b"\r\n ", b"\r\n\t", b"\n ", b"\n\t"):
        data = data.replace(fold, b"")
    text = b"\n".join([match[1] for match in islice(pattern.finditer(data), _MAX_PROPERTY_COUNT)])
    # NUL is a placeholder for an escaped backslash, so that the next character is not parsed as an escape.
    for escape, replacement in ((b"\\\\", b"\0"), (b"\\n", b"\n"), (b"\\N", b"\n"), (b"\\,", b","), (b"\\;", b";")):
        text = text.replace(escape, replacement)
    return text.replace(b"\0", b"\\")
