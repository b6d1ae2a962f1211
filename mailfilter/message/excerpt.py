"""The bounded part of a message that the filter classifies, and its stored form. Unpacking can raise ValueError."""

import threading
from collections.abc import Iterable
from compression.zstd import CompressionParameter, ZstdCompressor, ZstdDecompressor, ZstdError
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mailfilter.message.parsed import ParsedMessage

# The stored form starts with this byte. Version 1 has no version byte, and starts with the Zstandard magic number.
FORMAT_VERSION = 2
_ZSTD_MAGIC_BYTE = 0x28
_VERSION_1_FIELDS = (b"header", b"subject", b"text", b"names", b"markup")


class Excerpt(NamedTuple):
    """No field contains a NUL. A field that a stored row lacks defaults to empty, so a new field needs no migration.

    `pack_excerpt` and `unpack_excerpt` map each field to its stored key. The keys must never change.
    """

    # These six are copied from ParsedMessage.
    header: bytes = b""
    subject: str = ""
    text: str = ""
    file_names: str = ""
    markup: str = ""
    sender: str = ""
    # The registrable domain or IP address of each link, newline-separated.
    link_domains: str = ""
    # `ParsedMessage.flags`, sorted and space-separated.
    flags: str = ""
    # The names of the signals that fired, space-separated.
    signals: str = ""

    @classmethod
    def from_parsed(
        cls, message: ParsedMessage, link_domains: Iterable[str] = (), signals: Iterable[str] = ()
    ) -> Excerpt:
        """Copy `message` without Reply-To, full links and attachments, which are large and read only by signals."""
        return cls(
            message.header,
            message.subject,
            message.text,
            message.file_names,
            message.markup,
            message.sender,
            "\n".join(link_domains),
            " ".join(sorted(message.flags)),
            " ".join(signals),
        )


def pack_excerpt(excerpt: Excerpt) -> bytes:
    """Serialize `excerpt` for the ledger: a version byte, then a Zstandard frame of NUL-separated keys and values.

    Every value except the raw header is UTF-8.
    """
    fields = (
        ("subject", excerpt.subject),
        ("text", excerpt.text),
        ("names", excerpt.file_names),
        ("markup", excerpt.markup),
        ("sender", excerpt.sender),
        ("links", excerpt.link_domains),
        ("traits", excerpt.flags),
        ("signals", excerpt.signals),
    )
    entries = [f"{key}\0{value}" for key, value in fields if value]
    payload = b"header\0%s\0%s" % (excerpt.header, "\0".join(entries).encode())
    return bytes([FORMAT_VERSION]) + _thread_local.compressor.compress(payload, ZstdCompressor.FLUSH_FRAME)


def unpack_excerpt(packed: bytes) -> Excerpt:
    """Deserialize `packed`, of any format version. Raise ValueError if it is corrupt."""
    try:
        if packed[0] == _ZSTD_MAGIC_BYTE:
            fields = dict(zip(_VERSION_1_FIELDS, _decompress_frame(packed).split(b"\0"), strict=True))
        elif packed[0] == FORMAT_VERSION:
            keys_and_values = _decompress_frame(packed[1:]).split(b"\0")
            fields = dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=False))
        else:
            raise ValueError("unknown version")
    except (ZstdError, IndexError) as error:
        raise ValueError(str(error)) from None
    return Excerpt(
        header=fields.get(b"header", b""),
        subject=fields.get(b"subject", b"").decode(),
        text=fields.get(b"text", b"").decode(),
        file_names=fields.get(b"names", b"").decode(),
        markup=fields.get(b"markup", b"").decode(),
        sender=fields.get(b"sender", b"").decode(),
        link_domains=fields.get(b"links", b"").decode(),
        flags=fields.get(b"traits", b"").decode(),
        signals=fields.get(b"signals", b"").decode(),
    )


def _decompress_frame(frame: bytes) -> bytes:
    decompressor = ZstdDecompressor()
    payload = decompressor.decompress(frame)
    if not decompressor.eof:
        raise ValueError("truncated Zstandard frame")
    return payload


class _ThreadState(threading.local):
    """One compressor per thread, reused to avoid allocating a compression context for each excerpt."""

    def __init__(self) -> None:
        self.compressor = ZstdCompressor(
            options={CompressionParameter.compression_level: 1, CompressionParameter.checksum_flag: 1}
        )


_thread_local = _ThreadState()
