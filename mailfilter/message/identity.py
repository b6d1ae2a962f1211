"""Computes the hash that identifies a learned message in the ledger. Never raises.

Identities are stored, so the value for a message must never change. That also constrains MIME parsing, the decoding of
the Subject and of file names, and `decode_transfer_encoding`. The identity ignores too much to transfer a verdict to a
copy: use the fingerprint for that.
"""

from mailfilter.message.headers.parsing import Header
from mailfilter.message.mime.transfer import decode_transfer_encoding, unquote_from_lines
from mailfilter.message.mime.tree import Part

_VERSION = b"1"
_IGNORED_BYTES = b"\r\n\t >"
_MAX_NAME_COUNT, _MAX_DECODED_PART_COUNT, _MAX_DECODED_SIZE = 60, 2000, 8 << 20


def compute_identity(header: Header, subject: str, parts: list[Part]) -> bytes:
    from hashlib import sha256

    fields = (_VERSION, header.get(b"message-id"), header.get(b"from"), header.get(b"date"), subject.encode())
    digest = sha256(b"\0".join(fields).translate(None, _IGNORED_BYTES))
    remaining_size = _MAX_DECODED_SIZE
    for index, part in enumerate(parts):
        content = part.body
        # Relays re-encode text, but do not change an attachment's base64.
        if index < _MAX_DECODED_PART_COUNT and part.is_text and (remaining_size := remaining_size - len(content)) >= 0:
            content = decode_transfer_encoding(unquote_from_lines(content), part.encoding)
        name = part.file_name.encode() if part.file_name_fields and index < _MAX_NAME_COUNT else b""
        digest.update(b"\0" + name + content.translate(None, _IGNORED_BYTES))
    return digest.digest()[:16]
