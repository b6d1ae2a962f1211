"""Lists the members of zip, RAR, 7z, tar and gzip files. On a corrupt file, an iterator raises after the valid members.

Nothing is written to disk, and no program is run. That excludes rarfile, which starts unrar to read a comment; the
libraries for 7z are under the LGPL.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from io import BytesIO
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.message.attachments.budget import STEP_COST, Budget
from mailfilter.message.mime.charsets import decode_text

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

# In bytes, for one member or for a 7z header.
MAX_DECOMPRESSED_SIZE = 4 << 20
ARCHIVE_EXTENSIONS = (".zip", ".rar", ".7z", ".tar", ".gz", ".tgz")

_MAX_NAME_LENGTH = 1000
_TAR_BLOCK_SIZE = 512


class ArchiveMember(NamedTuple):
    """`name` is "" if the names are encrypted too. `content` is set only for a nested archive."""

    name: str
    encrypted: bool = False
    content: bytes = b""


def open_zip(data: bytes, budget: Budget) -> ZipFile:
    from zipfile import ZipFile

    budget.consume(10 * STEP_COST + STEP_COST * data.count(b"PK\1\2"))
    return ZipFile(BytesIO(data))


def read_zip_member(archive: ZipFile, entry: ZipInfo, max_size: int, budget: Budget) -> bytes:
    """Read up to `max_size` bytes of `entry`.

    Return b"" unless it is unencrypted and stored or deflated: `zipfile` bounds its output only for those methods.
    """
    if entry.compress_type not in (0, 8) or entry.flag_bits & 1:
        return b""
    max_size = min(max_size, entry.file_size, budget.remaining // 2)
    budget.consume(10 * STEP_COST + max_size)
    with archive.open(entry) as member:
        return member.read(max_size)


def iter_zip_members(archive: ZipFile, budget: Budget) -> Iterator[ArchiveMember]:
    for entry in archive.infolist():
        name = entry.filename
        # zipfile replaces `filename` with a valid Unicode Path extra field, which is already decoded.
        if not name.isascii() and not entry.flag_bits & 0x800 and entry.orig_filename.startswith(name):
            # Without the UTF-8 flag, Windows writes its local code page, and zipfile assumes cp437.
            name = _decode_name(name.encode("cp437", "replace"), budget)
        if not name.endswith("/"):
            is_archive = name.lower().endswith(ARCHIVE_EXTENSIONS)
            content = read_zip_member(archive, entry, MAX_DECOMPRESSED_SIZE, budget) if is_archive else b""
            yield ArchiveMember(name, bool(entry.flag_bits & 1), content)


def iter_gzip_members(data: bytes, budget: Budget) -> Iterator[ArchiveMember]:
    has_extra_field, has_name = data[3] & 4, data[3] & 8
    start = 12 + int.from_bytes(data[10:12], "little") if has_extra_field else 10
    if has_name:
        yield ArchiveMember(_decode_name(data[start : start + _MAX_NAME_LENGTH].partition(b"\0")[0], budget))
    content = zlib.decompressobj(31).decompress(data, min(MAX_DECOMPRESSED_SIZE, budget.remaining // 2 + 1))
    budget.consume(len(content))
    if content.startswith(b"ustar", 257):
        yield from iter_tar_members(content, budget)


def iter_tar_members(data: bytes, budget: Budget) -> Iterator[ArchiveMember]:
    """Yield the files in `data`, charging `budget` for every header, including extended headers."""
    from tarfile import TarInfo

    offset, long_name = 0, b""
    while data[offset : offset + _TAR_BLOCK_SIZE].strip(b"\0"):
        budget.consume(8 * STEP_COST)
        entry = TarInfo.frombuf(data[offset : offset + _TAR_BLOCK_SIZE], "latin-1", "strict")
        offset += _TAR_BLOCK_SIZE
        content = data[offset : offset + min(entry.size, 2 * _MAX_NAME_LENGTH)]
        if entry.isfile():
            yield ArchiveMember(_decode_name(long_name or entry.name.encode("latin-1"), budget))
        long_names = {b"L": content.rstrip(b"\0"), b"x": content.partition(b" path=")[2].partition(b"\n")[0]}
        long_name = long_names.get(entry.type, b"")
        offset += max(entry.size + -entry.size % _TAR_BLOCK_SIZE, 0)


def iter_rar4_members(data: bytes, budget: Budget) -> Iterator[ArchiveMember]:
    """Yield the files in `data`, by the layout in the RAR 4 technical note."""
    main_header, file_header, directory = 0x73, 0x74, 0xE0
    offset = 7
    while offset < len(data):
        budget.consume(STEP_COST)
        header_type, flags, size = struct.unpack_from("<xxBHH", data, offset)
        if header_type == main_header and flags & 0x80:
            yield ArchiveMember("", encrypted=True)
            return
        if header_type == file_header and flags & directory != directory:
            start = offset + (40 if flags & 0x100 else 32)
            name = data[start : start + struct.unpack_from("<H", data, offset + 26)[0]]
            # A compressed Unicode form may follow the name in the local code page.
            yield ArchiveMember(_decode_name(name.partition(b"\0")[0], budget), bool(flags & 4))
        offset += max(size, 7) + (struct.unpack_from("<I", data, offset + 7)[0] if flags & 0x8000 else 0)


def iter_rar5_members(data: bytes, budget: Budget) -> Iterator[ArchiveMember]:
    """Yield the files in `data`, by the layout in https://www.rarlab.com/technote.htm."""
    file_header, encryption_header, encryption_record = 2, 4, 1
    file = BytesIO(data)

    def read_number() -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = file.read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    offset = 8
    while offset < len(data):
        budget.consume(3 * STEP_COST)
        file.seek(offset + 4)
        end = read_number() + file.tell()
        header_type, flags = read_number(), read_number()
        extra_size = read_number() if flags & 1 else 0
        offset = end + (read_number() if flags & 2 else 0)
        if header_type == encryption_header:
            yield ArchiveMember("", encrypted=True)
            return
        if header_type == file_header:
            file_flags, _size, _attributes = read_number(), read_number(), read_number()
            file.read(4 * (file_flags & 6).bit_count())  # skip the modification time and the checksum
            _compression, _system = read_number(), read_number()
            name = file.read(read_number())[-_MAX_NAME_LENGTH:].decode(errors="replace")
            if not file_flags & 1:
                yield ArchiveMember(name, extra_size > 1 and data[end - extra_size + 1] == encryption_record)


def iter_7z_members(data: bytes, budget: Budget) -> Iterator[ArchiveMember]:
    """Yield the files in `data`, by the layout in 7-Zip's 7zFormat.txt.

    The name list is located by searching for its tag, without parsing the tables that precede it.
    """
    aes_coder_id, encoded_header_tag = b"\x06\xf1\x07\x01", b"\x17\x06"
    offset, size = struct.unpack_from("<QQ", data, 12)
    header = data[32 + offset : 32 + offset + size]
    if header.startswith(encoded_header_tag):
        if aes_coder_id in header:
            yield ArchiveMember("", encrypted=True)
            return
        header = _decompress_7z_header(data, header, budget)
    encrypted = aes_coder_id in header
    for tag in re.finditer(b"\x11", header):
        budget.consume(STEP_COST)
        size, start = _read_7z_number(header, tag.end())
        # A zero byte, then NUL-terminated UTF-16 names.
        if size > 4 and size % 2 and header.startswith(b"\0", start) and header.startswith(b"\0\0", start + size - 2):
            budget.consume(size)
            for name in header[start + 1 : start + size - 2].decode("utf-16-le", "replace").split("\0"):
                budget.consume(STEP_COST)
                if name and name.replace("\u202e", "").isprintable():
                    yield ArchiveMember(name, encrypted)


def _decompress_7z_header(data: bytes, streams_info: bytes, budget: Budget) -> bytes:
    import lzma

    # Ignore the declared dictionary size: the dictionary need not be larger than the output.
    max_size = min(MAX_DECOMPRESSED_SIZE, budget.remaining // 4)
    coder = {"id": lzma.FILTER_LZMA2, "dict_size": max(max_size, 4096)}
    if match := re.search(rb"\x03\x01\x01\x05(.)", streams_info, re.S):
        properties = match[1][0]
        coder |= {"id": lzma.FILTER_LZMA1, "lc": properties % 9, "lp": properties // 9 % 5, "pb": properties // 45}
    start, offset = _read_7z_number(streams_info, 2)
    size, _ = _read_7z_number(streams_info, offset + 2)
    compressed = data[32 + start : 32 + start + size]
    header = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[coder]).decompress(compressed, max_size)
    budget.consume(20 * STEP_COST + 2 * len(header))
    return header


def _read_7z_number(data: bytes, offset: int) -> tuple[int, int]:
    """Return the number at `offset` and its end offset. The first byte has a leading one for each following byte."""
    first_byte = data[offset]
    extra_byte_count = 8 - (first_byte ^ 0xFF).bit_length()
    end = offset + 1 + extra_byte_count
    return int.from_bytes(data[offset + 1 : end], "little") | (
        first_byte & 0xFF >> extra_byte_count
    ) << 8 * extra_byte_count, end


def _decode_name(name: bytes, budget: Budget) -> str:
    if not name.isascii():
        budget.consume(10 * STEP_COST)  # for charset detection
    return decode_text(name[-_MAX_NAME_LENGTH:])
