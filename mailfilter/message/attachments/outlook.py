"""Converts an Outlook .msg file (MS-OXMSG) to a MIME message. Raises on a corrupt file.

The message's identity is computed from the output, so the output for a file must never change. python-oxmsg reads
neither RTF bodies nor embedded messages, and extract-msg is under the GPL.
"""

import re
import struct
from base64 import encodebytes
from contextlib import suppress
from email.utils import formatdate, quote
from typing import TYPE_CHECKING
from urllib.parse import quote as percent_encode

from mailfilter.message.attachments.budget import STEP_COST, Budget, OverBudgetError
from mailfilter.message.attachments.office import open_ole_file
from mailfilter.message.attachments.rtf import extract_rtf_text, extract_wrapped_html
from mailfilter.message.headers.parsing import normalize_line_endings
from mailfilter.message.mime.charsets import decode_html, decode_text

if TYPE_CHECKING:
    from olefile import OleFileIO  # type: ignore[import-untyped]

_MAX_EMBEDDING_DEPTH = 4
_MAX_RECIPIENT_COUNT = 100
_MAX_RTF_TEXT_LENGTH = 1_000_000
# Per byte. The decompressor is a Python loop, and expands its input up to eight times.
_COMPRESSED_RTF_COST = 10
_FILE_BASE_BUDGET, _FILE_BUDGET_PER_BYTE = 20_000_000, 3
_PROPERTIES_STREAM, _VALUE_STREAM_PREFIX = "__properties_version1.0", "__substg1.0_"
# MAPI property IDs (MS-OXPROPS).
_SUBJECT, _SUBMIT_TIME, _TRANSPORT_HEADER, _MESSAGE_ID = 0x0037, 0x0039, 0x007D, 0x1035
_SENDER_NAME, _SENDER_ADDRESS, _SENDER_SMTP_ADDRESS = 0x0C1A, 0x0C1F, 0x5D01
_RECIPIENT_TYPE, _RECIPIENT_ADDRESS, _RECIPIENT_SMTP_ADDRESS = 0x0C15, 0x3003, 0x39FE
_TEXT_BODY, _RTF_BODY, _HTML_BODY, _INTERNET_CODE_PAGE, _CODE_PAGE = 0x1000, 0x1009, 0x1013, 0x3FDE, 0x3FFD
_ATTACHMENT_DATA, _SHORT_NAME, _LONG_NAME, _MEDIA_TYPE, _CONTENT_ID = 0x3701, 0x3704, 0x3707, 0x370E, 0x3712
# These describe the original body, which Outlook does not keep. The last is a line that Exchange prepends.
_OBSOLETE_FIELD_PATTERN = re.compile(
    rb"^(?:content-(?:type|transfer-encoding|disposition|length)[ \t]*:|microsoft mail internet headers)"
    rb".*\n(?:[ \t].*\n)*+",
    re.I | re.M,
)
_MEDIA_TYPE_PATTERN = re.compile(r"[\w.+-]+/[\w.+-]+", re.A)


class _Storage:
    """The properties of a message, a recipient or an attachment. `path` is "" or ends in a slash."""

    def __init__(self, ole_file: OleFileIO, budget: Budget, path: str, header_size: int, charset: bytes = b"") -> None:
        self.ole_file, self.budget, self.path = ole_file, budget, path
        table = self._read_stream(_PROPERTIES_STREAM)[header_size : header_size + 16_000]
        self.integers: dict[int, int] = {
            property_id: value & 0xFFFFFFFF if property_type == 3 else value
            for property_type, property_id, value in struct.iter_unpack("<HH4xQ", table[: len(table) // 16 * 16])
        }
        self.charset = self.get_charset(_CODE_PAGE) or self.get_charset(_INTERNET_CODE_PAGE) or charset

    def get_charset(self, property_id: int) -> bytes:
        return b"cp%d" % self.integers[property_id] if property_id in self.integers else b""

    def read_bytes(self, property_id: int, property_type: int = 0x102) -> bytes:
        return self._read_stream(f"{_VALUE_STREAM_PREFIX}{property_id:04X}{property_type:04X}")

    def read_text(self, property_id: int) -> str:
        text = self.read_bytes(property_id, 0x1F).decode("utf-16-le", "replace")
        return (text or decode_text(self.read_bytes(property_id, 0x1E), self.charset)).rstrip("\0")

    def read_line(self, *property_ids: int) -> str:
        """Return the first of `property_ids` that is set, on one line so that it cannot add a header field."""
        return " ".join(next(filter(None, map(self.read_text, property_ids)), "")[:2000].split())

    def open_child(self, name: str, header_size: int = 8) -> _Storage:
        self.budget.consume(10 * STEP_COST)
        return _Storage(self.ole_file, self.budget, f"{self.path}{name}/", header_size, self.charset)

    def list_children(self, prefix: str) -> list[str]:
        """Return the names of the children that are numbered consecutively after `prefix`."""
        names: list[str] = []
        while self.ole_file.exists(self.path + (name := f"{prefix}_version1.0_#{len(names):08X}")):
            self.budget.consume(STEP_COST)
            names.append(name)
        return names

    def _read_stream(self, name: str) -> bytes:
        if not self.ole_file.exists(self.path + name):
            return b""
        content: bytes = self.ole_file.openstream(self.path + name).read()
        # Streams may share their sectors, so the output is charged as well as the reads.
        self.budget.record_cost(len(content) // 4)
        return content


def is_outlook_message(ole_file: OleFileIO) -> bool:
    return any(entry.name.startswith(_VALUE_STREAM_PREFIX) for entry in ole_file.root.kids)


def convert_msg_file(data: bytes) -> bytes | None:
    """Return the MIME form of a file that a user named, or None if `data` is another kind of OLE file."""
    budget = Budget(_FILE_BASE_BUDGET + _FILE_BUDGET_PER_BYTE * len(data))
    ole_file = open_ole_file(data, budget, _FILE_BASE_BUDGET // 10)
    return convert_outlook_message(ole_file, budget) if is_outlook_message(ole_file) else None


def convert_outlook_message(ole_file: OleFileIO, budget: Budget) -> bytes:
    return _build_message(_Storage(ole_file, budget, "", 32), 0)


def _build_message(message: _Storage, depth: int) -> bytes:
    header = _build_header(message)
    parts = [_build_multipart("alternative", _build_body_parts(message), depth)]
    with suppress(OverBudgetError):  # keep the body and the earlier attachments
        for name in message.list_children("__attach"):
            parts.append(_build_attachment(message.open_child(name), depth))
    return header + _build_multipart("mixed", parts, depth)


def _build_header(message: _Storage) -> bytes:
    """Return the header as delivered. Mail within one Exchange site has none, so it is built from the properties."""
    if delivered := message.read_text(_TRANSPORT_HEADER).strip():
        header = normalize_line_endings(delivered.encode() + b"\n").partition(b"\n\n")[0].rstrip() + b"\n"
        return _OBSOLETE_FIELD_PATTERN.sub(b"", header)
    recipients = [message.open_child(name) for name in message.list_children("__recip")[:_MAX_RECIPIENT_COUNT]]
    sender_address = message.read_line(_SENDER_SMTP_ADDRESS, _SENDER_ADDRESS)
    sender_name = message.read_line(_SENDER_NAME)
    fields = {"From": f'"{quote(sender_name)}" <{sender_address}>' if sender_name else sender_address}
    for recipient_type, name in enumerate(("To", "Cc"), 1):
        fields[name] = ", ".join(
            recipient.read_line(_RECIPIENT_SMTP_ADDRESS, _RECIPIENT_ADDRESS)
            for recipient in recipients
            if recipient.integers.get(_RECIPIENT_TYPE, 1) == recipient_type
        )
    # A FILETIME counts units of 100 ns since 1601.
    timestamp = message.integers.get(_SUBMIT_TIME, 0) // 10_000_000 - 11_644_473_600
    fields["Date"] = formatdate(timestamp) if 0 < timestamp < 1 << 32 else ""
    fields["Subject"], fields["Message-ID"] = message.read_line(_SUBJECT), message.read_line(_MESSAGE_ID)
    fields["MIME-Version"] = "1.0"
    return "".join([f"{name}: {value}\n" for name, value in fields.items() if value]).encode()


def _build_body_parts(message: _Storage) -> list[bytes]:
    text = message.read_text(_TEXT_BODY)
    html = decode_html(message.read_bytes(_HTML_BODY), message.get_charset(_INTERNET_CODE_PAGE))
    html = html or message.read_text(_HTML_BODY)
    if not html and (rtf := _read_rtf_body(message)):
        html = extract_wrapped_html(rtf, message.budget, _MAX_RTF_TEXT_LENGTH)
        if not (html or text):
            text = extract_rtf_text(rtf, message.budget, _MAX_RTF_TEXT_LENGTH)
    bodies = {subtype: body for subtype, body in (("plain", text), ("html", html)) if body} or {"plain": ""}
    return [_build_leaf(f"text/{subtype}; charset=utf-8", body.encode()) for subtype, body in bodies.items()]


def _read_rtf_body(message: _Storage) -> bytes:
    """Return the decompressed RTF body, or b"" if it is missing, corrupt or over budget."""
    if not (compressed := message.read_bytes(_RTF_BODY)):
        return b""
    from compressed_rtf import decompress  # type: ignore[import-untyped]

    try:
        message.budget.consume(_COMPRESSED_RTF_COST * len(compressed))
        return bytes(decompress(compressed))
    except Exception:  # the library raises the base class
        return b""


def _build_attachment(attachment: _Storage, depth: int) -> bytes:
    embedded_name = f"{_VALUE_STREAM_PREFIX}{_ATTACHMENT_DATA:04X}000D"
    if depth < _MAX_EMBEDDING_DEPTH and attachment.ole_file.exists(attachment.path + embedded_name):
        embedded = _build_message(attachment.open_child(embedded_name, 24), depth + 1)
        return b"Content-Type: message/rfc822\n\n" + embedded
    media_type = attachment.read_line(_MEDIA_TYPE).lower()
    if media_type.startswith("multipart/"):  # a signed message is stored whole, with its Content-Type field
        media_type = "message/rfc822"
    elif not _MEDIA_TYPE_PATTERN.fullmatch(media_type):
        media_type = "application/octet-stream"
    is_inline = media_type.startswith("image/") and attachment.read_line(_CONTENT_ID)
    file_name = percent_encode(attachment.read_line(_LONG_NAME, _SHORT_NAME))
    disposition = f"Content-Disposition: {'inline' if is_inline else 'attachment'}; filename*=utf-8''{file_name}\n"
    return disposition.encode() + _build_leaf(media_type, attachment.read_bytes(_ATTACHMENT_DATA))


def _build_leaf(content_type: str, content: bytes) -> bytes:
    return f"Content-Type: {content_type}\nContent-Transfer-Encoding: base64\n\n".encode() + encodebytes(content)


def _build_multipart(subtype: str, parts: list[bytes], depth: int) -> bytes:
    """Return a multipart of `parts`, or the only part. The boundary cannot occur in base64."""
    if len(parts) == 1:
        return parts[0]
    boundary = f"=_{subtype}_{depth}".encode()
    body = b"".join([b"--%s\n%s\n" % (boundary, part) for part in parts])
    return b'Content-Type: multipart/%s; boundary="%s"\n\n%s--%s--\n' % (subtype.encode(), boundary, body, boundary)
