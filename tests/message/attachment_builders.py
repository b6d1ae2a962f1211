"""Builds small files in the formats that mail carries, from their specifications."""

import binascii
import io
import lzma
import struct
import tarfile
import zipfile

from tests.message.builders import make_base64_part, make_message, make_multipart, make_part


def make_attachment(name, data, content_type="application/octet-stream"):
    return make_base64_part(data, content_type, f'Content-Disposition: attachment; filename="{name}"')


def make_message_with_attachment(name, data, content_type="application/octet-stream"):
    return make_message(make_multipart(make_part("hello"), make_attachment(name, data, content_type)))


def make_zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def make_tar(*names, mode="w", tar_format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode, format=tar_format) as archive:
        for name in names:
            entry = tarfile.TarInfo(name)
            entry.size = 600
            archive.addfile(entry, io.BytesIO(b"x" * 600))
    return file.getvalue()


def make_rar4(*names, flags=0, main_flags=0):
    def make_block(header_type, flags, fields):
        header = struct.pack("<BHH", header_type, flags, 7 + len(fields)) + fields
        return struct.pack("<H", binascii.crc32(header) & 0xFFFF) + header

    fields = [struct.pack("<IIBIIBBHI", 2, 2, 2, 0, 0, 20, 0x30, len(name), 0x20) + name for name in names]
    files = b"".join(make_block(0x74, 0x8000 | flags, file_fields) + b"MZ" for file_fields in fields)
    return b"Rar!\x1a\7\0" + make_block(0x73, main_flags, bytes(6)) + files


def make_rar5(*names):
    def make_block(fields):
        header = bytes([len(fields)]) + fields
        return struct.pack("<I", binascii.crc32(header)) + header

    files = [make_block(b"\2\2\2\4\2\x20" + bytes(6) + bytes([len(name)]) + name) + b"MZ" for name in names]
    return b"Rar!\x1a\7\1\0" + make_block(b"\1\0\0") + b"".join(files) + make_block(b"\5\0\0")


def make_7z(*names):
    """Return a 7z archive of empty files called `names`, with a compressed header."""

    def encode_number(value):
        return b"\xff" + struct.pack("<Q", value)

    name_list = b"\0" + "".join(f"{name}\0" for name in names).encode("utf-16-le")
    empty = b"\xff" * ((len(names) + 7) // 8)
    header = (
        b"\1\5"
        + encode_number(len(names))
        + b"".join(tag + encode_number(len(empty)) + empty for tag in (b"\x0e", b"\x0f"))
    )
    header += b"\x11" + encode_number(len(name_list)) + name_list + b"\0\0"
    compressed = lzma.compress(header, lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, "dict_size": 1 << 16}])
    coder = b"\7\x0b\1\0\1\x23\3\1\1\5\x5d\0\0\1\0\x0c" + encode_number(len(header)) + b"\0\0"
    end = b"\x17\6\0\1\x09" + encode_number(len(compressed)) + b"\0" + coder
    start = struct.pack("<QQI", len(compressed), len(end), binascii.crc32(end))
    return b"7z\xbc\xaf\x27\x1c\0\4" + struct.pack("<I", binascii.crc32(start)) + start + compressed + end


def make_docx(body, **extra_members):
    return make_zip({"word/document.xml": f"<w:document><w:body>{body}</w:body></w:document>", **extra_members})


def make_ole_file(streams):
    """Return an OLE file of `streams`, by path. It has one allocation sector, so it holds about 60 KB."""
    end, free = 0xFFFFFFFE, 0xFFFFFFFF
    chain, mini_chain, sectors, mini_sectors, entries = [0xFFFFFFFD], [], bytearray(), bytearray(), [b""]

    def allocate(data, table, area, sector_size):
        start, count = len(table), -(-len(data) // sector_size)
        table += [*range(start + 1, start + count), end][:count]
        area += data.ljust(count * sector_size, b"\0")
        return start if count else end

    def make_entry(name, entry_type, right, child, start, size):
        name = f"{name}\0".encode("utf-16-le")
        return struct.pack("<64sHBBIII36xIQ", name, len(name), entry_type, 1, free, right, child, start, size)

    def add_children(prefix):
        """Add the entries under `prefix` as a chain of right siblings, and return the index of the first."""
        right = free
        for name in sorted({path[len(prefix) :].split("/")[0] for path in streams if path.startswith(prefix)})[::-1]:
            if (data := streams.get(prefix + name)) is None:
                entry = make_entry(name, 1, right, add_children(f"{prefix}{name}/"), 0, 0)
            else:
                area = (mini_chain, mini_sectors, 64) if len(data) < 4096 else (chain, sectors, 512)
                entry = make_entry(name, 2, right, free, allocate(data, *area), len(data))
            right = len(entries)
            entries.append(entry)
        return right

    first_child = add_children("")
    entries[0] = make_entry(
        "Root Entry", 5, free, first_child, allocate(mini_sectors, chain, sectors, 512), len(mini_sectors)
    )
    mini_table = allocate(struct.pack(f"<{len(mini_chain)}I", *mini_chain), chain, sectors, 512)
    directory = allocate(b"".join(entries), chain, sectors, 512)
    header = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(16)
    header += struct.pack(
        "<5H6x10I", 0x3E, 3, 0xFFFE, 9, 6, 0, 1, directory, 0, 4096, mini_table, -(-len(mini_chain) // 128), end, 0, 0
    )
    return header.ljust(512, b"\xff") + struct.pack(f"<{len(chain)}I", *chain).ljust(512, b"\xff") + sectors


def make_msg_streams(properties, path="", header_size=32):
    """Return the streams of one .msg storage. `properties` maps a tag to a string, bytes or an integer."""
    table = [struct.pack("<I4xQ", tag, value) for tag, value in properties.items() if isinstance(value, int)]
    return {f"{path}__properties_version1.0": bytes(header_size) + b"".join(table)} | {
        f"{path}__substg1.0_{tag:08X}": value.encode("utf-16-le") if isinstance(value, str) else value
        for tag, value in properties.items()
        if not isinstance(value, int)
    }


def make_msg(properties, *attachments):
    streams = make_msg_streams(properties)
    for index, attachment in enumerate(attachments):
        streams |= make_msg_streams(attachment, f"__attach_version1.0_#{index:08X}/", 8)
    return make_ole_file(streams)


def make_doc(ansi_text, unicode_text):
    """Return a Word file with two pieces: `ansi_text` in cp1252 and `unicode_text` in UTF-16."""
    document = bytes(1024) + ansi_text.encode("cp1252").ljust(1024) + unicode_text.encode("utf-16-le")
    pieces = struct.pack("<III2xI4xI2x", 0, len(ansi_text), len(ansi_text + unicode_text), 1 << 30 | 2048, 2048)
    return make_ole_file({"0Table": b"\2" + struct.pack("<I", len(pieces)) + pieces, "WordDocument": document})


def make_xls(*cells):
    strings = bytes(8) + b"".join(struct.pack("<HB", len(cell), 1) + cell.encode("utf-16-le") for cell in cells)
    return make_ole_file({"Workbook": struct.pack("<HH16xHH", 0x809, 16, 0xFC, len(strings)) + strings})


def make_tnef(*attributes):
    """Return a TNEF file. Each of `attributes` is an (ID, value) pair."""
    packed = [
        struct.pack("<BHHI", 2, attribute_id, 6, len(value)) + value + b"\0\0" for attribute_id, value in attributes
    ]
    return b"\x78\x9f\x3e\x22\1\0" + b"".join(packed)


def make_signed_data(content, chunk_size=1000):
    """Return CMS SignedData as a streaming signer writes it: indefinite lengths, and `content` in chunks."""
    pkcs7 = bytes.fromhex("06092a864886f70d0107")
    chunks = [content[start : start + chunk_size] for start in range(0, len(content), chunk_size)]
    octets = b"".join(b"\4\x82" + len(chunk).to_bytes(2) + chunk for chunk in chunks)
    inner = b"\x30\x80" + pkcs7 + b"\1\xa0\x80\x24\x80" + octets + bytes(6)
    return b"\x30\x80" + pkcs7 + b"\2\xa0\x80\x30\x80\2\1\1\x31\0" + inner + b"\x31\0" + bytes(6)


def make_invitation(*lines):
    return "\r\n".join(["BEGIN:VCALENDAR", "BEGIN:VEVENT", "UID:serial", *lines, "END:VEVENT", "END:VCALENDAR", ""])


def to_uuencoded(name, data):
    lines = [binascii.b2a_uu(data[start : start + 45]) for start in range(0, len(data), 45)]
    return f"begin 600 {name}\n{b''.join(lines).decode()} \nend\n"
