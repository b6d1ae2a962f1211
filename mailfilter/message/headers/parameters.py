"""Parses Content-Type and Content-Disposition, and their parameters (RFC 2045 and 2231). Never raises."""

import re
from functools import lru_cache
from urllib.parse import unquote_to_bytes

from mailfilter.message.headers.parsing import decode_field
from mailfilter.message.mime.charsets import decode_text

MAX_NAME_LENGTH = 1000

_MEDIA_TYPE_PATTERN = re.compile(rb"[\s\"]*+(?:\([^)]*+\)\s*+)?([\w.+-]++)\s*+/\s*+([\w.+-]++)")
_PARAMETER_PATTERN = re.compile(
    rb"""[;\s](boundary|charset|name|filename)(?:\*(\d{1,3}))?(\*)?\s*+=\s*+(?:"((?:[^"\\]++|\\.)*+)|([^;\n]*+))""",
    re.I,
)


@lru_cache(maxsize=256)
def parse_content_type(value: bytes) -> tuple[bytes, bytes, bytes, bool, bool]:
    """Return the lower-case media type, charset, boundary, whether there is a file name, and whether DelSp is set."""
    match = _MEDIA_TYPE_PATTERN.match(value)
    media_type = (b"%s/%s" % match.groups()).lower()[:100] if match else b""
    parameters, _ = _parse_parameters(value)
    boundary = parameters.get(b"boundary", b"").rstrip() if media_type.startswith(b"multipart/") else b""
    charset = b"".join(parameters.get(b"charset", b"").split()[:1])[:40]
    flowed = b"flowed" in (lowercase_value := value.lower()) and bool(re.search(rb'delsp\s*=\s*"?yes', lowercase_value))
    return media_type, charset, boundary, b"name" in parameters or b"filename" in parameters, flowed


def parse_file_name(value: bytes) -> str:
    parameters, charsets = _parse_parameters(value)
    key = b"filename" if parameters.get(b"filename") else b"name"
    name = parameters.get(key, b"")[:MAX_NAME_LENGTH]
    return decode_text(name, charsets[key]) if charsets.get(key) else decode_field(name)


def _parse_parameters(value: bytes) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
    """Return the parameter values, with RFC 2231 sections joined and unescaped, and their charsets, both by name."""
    sections: dict[bytes, dict[int, bytes]] = {}
    charsets: dict[bytes, bytes] = {}
    for key, number, escaped, quoted, unquoted in _PARAMETER_PATTERN.findall(value)[:100]:
        name, section = key.lower(), quoted.replace(b"\n", b"").replace(b'\\"', b'"') or unquoted.strip()
        if escaped:
            if int(number or 0) == 0 and section.count(b"'") >= 2:
                charsets[name], _, section = section.split(b"'", 2)
                sections.get(name, {}).pop(0, None)
            section = unquote_to_bytes(section)
        sections.setdefault(name, {}).setdefault(int(number or 0), section)
    return {
        name: b"".join(map(sections_by_number.__getitem__, sorted(sections_by_number)))
        for name, sections_by_number in sections.items()
    }, charsets
