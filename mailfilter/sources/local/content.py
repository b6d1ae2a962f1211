"""Reads a file as a stream of decompressed chunks, converts Outlook's .msg, and checks that it is mail.

Memory use is bounded regardless of the decompressed size. Every failure is an UnreadableSourceError naming the file.
"""

import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from io import BufferedReader
from itertools import chain

from mailfilter.message.headers.parsing import split_header
from mailfilter.sources.entry import UnreadableSourceError

# Longer messages are truncated to this many bytes. It exceeds the 64 MB that the daemon accepts by default.
MAX_MESSAGE_LENGTH = 80 << 20
CHUNK_SIZE = 1 << 16
DBOX_HINT = "Dovecot's mdbox and sdbox formats are not supported; read the account over IMAP"

_OLE_MAGIC = b"\xd0\xcf\x11\xe0"
# A dbox file starts with its version, its message header size and its creation time.
_is_dbox_file = re.compile(rb"[12] M[0-9a-f]+ C[0-9a-f]+\n").match

_DECOMPRESSORS_BY_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",
}
_MAIL_FIELD = (
    rb"(?i:return-path|received|from|delivered-to|date|subject|to|cc|message-id|mime-version|content-type"
    rb"|authentication-results|dkim-signature|x-mailfilter|x-original-to)[ \t]*:"
)
starts_with_mail_field = re.compile(_MAIL_FIELD).match
_has_mail_field = re.compile(rb"(?m)^" + _MAIL_FIELD).search
_UNSUPPORTED_FORMAT_HINTS = {
    (b"\xff\xfe", b"\xfe\xff"): "it is UTF-16 text; save the message again from the mail client, as .eml or mbox",
    (b"!BDN",): "Outlook's .pst and .ost files must first be converted to .eml, .msg or mbox",
    (b"CRYPTED",): "Dovecot has encrypted it; read the folder over IMAP",
    (b"PK\x03\x04",): "it is a zip archive; unpack it first",
    (b"Dovecot-LZ4",): "Dovecot's lz4 compression is not supported; read the folder over IMAP",
}


def open_without_atime(path: str) -> int:
    """Open `path` without updating its access time, which mutt and shells use to detect new mail in an mbox."""
    try:
        return os.open(path, os.O_RDONLY | getattr(os, "O_NOATIME", 0))
    except PermissionError:  # O_NOATIME requires ownership of the file
        return os.open(path, os.O_RDONLY)


def read_chunks(name: str, file: BufferedReader) -> Iterator[bytes]:
    """Yield the content of `file` without a leading byte-order mark or blank lines. The first chunk is read in full."""
    try:
        chunks = _decompress_chunks(file)
        head = read_prefix(chunks, CHUNK_SIZE)
        if head.startswith(_OLE_MAGIC):
            yield convert_if_msg(name, read_prefix(chain([head], chunks), MAX_MESSAGE_LENGTH))
            return
        head = head.removeprefix(b"\xef\xbb\xbf").lstrip()
        if b"\r" in head and b"\n" not in head:  # classic Mac OS line endings
            head, chunks = head.replace(b"\r", b"\n"), (chunk.replace(b"\r", b"\n") for chunk in chunks)
        yield head
        yield from chunks
    except UnreadableSourceError:
        raise
    except OSError as error:
        raise UnreadableSourceError(
            f"{name}: {error.strerror or f'its compressed data is damaged ({error})'}"
        ) from None
    except EOFError:
        raise UnreadableSourceError(f"{name}: its compressed data is truncated") from None
    except Exception as error:  # each decompressor has its own exception class
        raise UnreadableSourceError(f"{name}: its compressed data is damaged ({error})") from None


def convert_if_msg(name: str, data: bytes) -> bytes:
    """Return the MIME form of `data` if it is an Outlook .msg file, and otherwise `data`."""
    if not data.startswith(_OLE_MAGIC):
        return data
    from mailfilter.message.attachments.outlook import convert_msg_file

    try:
        raw = convert_msg_file(data)
    except Exception:  # olefile raises many exception types on a corrupt file
        raise UnreadableSourceError(f"{name}: not mail: it is a damaged Outlook or Office file") from None
    if raw is None:
        raise UnreadableSourceError(f"{name}: not mail: it is an Office document, not an Outlook message")
    return raw


def read_prefix(chunks: Iterable[bytes], min_length: int) -> bytes:
    """Join `chunks` until the result has at least `min_length` bytes or they are exhausted."""
    prefix_chunks = []
    length = 0
    for chunk in chunks:
        prefix_chunks.append(chunk)
        length += len(chunk)
        if length >= min_length:
            break
    return b"".join(prefix_chunks)


def require_mail(name: str, head: bytes) -> None:
    """Raise UnreadableSourceError unless `head` starts with a header that has at least one common mail field."""
    if _is_dbox_file(head):
        raise UnreadableSourceError(f"{name}: {DBOX_HINT}")
    if starts_with_mail_field(head) or _has_mail_field(split_header(head)[0]):
        return
    reason = "it has no header with From, To, Subject or the like" if head else "it is empty"
    if head.startswith(b"ustar", 257):
        reason = "it is a tar archive; unpack it first"
    reason = next((hint for magic, hint in _UNSUPPORTED_FORMAT_HINTS.items() if head.startswith(magic)), reason)
    raise UnreadableSourceError(f"{name}: not mail: {reason}")


def _decompress_chunks(file: BufferedReader) -> Iterator[bytes]:
    magic = file.peek(8)
    for prefix, module_name in _DECOMPRESSORS_BY_MAGIC.items():
        if magic.startswith(prefix):
            file = import_module(module_name).open(file)
    return iter(partial(file.read, CHUNK_SIZE), b"")
