"""Extracts the body and the attachments from Outlook's winmail.dat (MS-OXTNEF). Raises on a corrupt file.

The only library for it is under the LGPL. A body stored only as compressed RTF is skipped: Outlook sends its text too.
"""

import struct
from collections.abc import Iterator

from mailfilter.message.attachments.budget import STEP_COST, Budget
from mailfilter.message.mime.charsets import decode_text

_ATTRIBUTE_HEADER = struct.Struct("<xHxxI")
_CHECKSUM_SIZE = 2
_BODY, _CODE_PAGE, _MESSAGE_PROPERTIES = 0x800C, 0x9007, 0x9003
_NEW_ATTACHMENT, _TITLE, _CONTENT, _ATTACHMENT_PROPERTIES = 0x9002, 0x8010, 0x800F, 0x9005
# MAPI property tags, as (type, ID).
_HTML_BODY, _LONG_NAME, _WIDE_LONG_NAME = (0x102, 0x1013), (0x1E, 0x3707), (0x1F, 0x3707)


def iter_tnef_files(data: bytes, budget: Budget) -> Iterator[tuple[bytes, str, bytes]]:
    """Yield (media type, file name, content) for each body and attachment in `data`. A body's name is ""."""
    charset, name, content = b"", "", b""
    offset = 6
    while offset + _ATTRIBUTE_HEADER.size <= len(data):
        budget.consume(2 * STEP_COST)
        attribute, length = _ATTRIBUTE_HEADER.unpack_from(data, offset)
        offset += _ATTRIBUTE_HEADER.size
        value = data[offset : offset + length]
        offset += length + _CHECKSUM_SIZE
        if attribute == _CODE_PAGE:
            charset = b"cp%d" % int.from_bytes(value[:4], "little")
        elif attribute == _BODY:
            yield b"text/plain", "", value
        elif attribute == _MESSAGE_PROPERTIES and (html := _find_property(value, _HTML_BODY)):
            yield b"text/html", "", html
        elif attribute == _NEW_ATTACHMENT and name:
            yield b"application/octet-stream", name, content
            name, content = "", b""
        elif attribute == _CONTENT:
            content = value
        elif attribute in (_TITLE, _ATTACHMENT_PROPERTIES):
            budget.consume(10 * STEP_COST)  # for charset detection
            ansi_name = value if attribute == _TITLE else _find_property(value, _LONG_NAME)
            unicode_name = _find_property(value, _WIDE_LONG_NAME)[:2000].decode("utf-16-le", "replace")
            name = (unicode_name or decode_text(ansi_name[:1000], charset)).rstrip("\0") or name
    if name:
        yield b"application/octet-stream", name, content


def _find_property(properties: bytes, tag: tuple[int, int]) -> bytes:
    """Return the value that follows `tag` and a value count of 1. Searching avoids parsing other property types."""
    rest = properties.partition(struct.pack("<HHI", *tag, 1))[2]
    return rest[4 : 4 + int.from_bytes(rest[:4], "little")]
