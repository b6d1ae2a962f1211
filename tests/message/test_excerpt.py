"""The stored form of an excerpt. Ledgers contain these keys, so they must never change."""

from compression import zstd

import pytest

from mailfilter.message.excerpt import Excerpt, pack_excerpt, unpack_excerpt

EXCERPT = Excerpt(
    header=b"To: \xff",
    subject="会议",
    text="body",
    file_names="a.pdf",
    markup="text/html",
    sender="a@example.org",
    link_domains="a.example\nb.example",
    flags="image short-body",
    signals="html_only",
)
PAYLOAD = (
    b"header\0To: \xff\0"
    + (
        "subject\0会议\0text\0body\0names\0a.pdf\0markup\0text/html\0sender\0a@example.org\0"
        "links\0a.example\nb.example\0traits\0image short-body\0signals\0html_only"
    ).encode()
)


def test_pack_writes_every_field_under_its_stored_key():
    assert all(EXCERPT)
    packed = pack_excerpt(EXCERPT)
    assert (packed[0], zstd.decompress(packed[1:])) == (2, PAYLOAD)


def test_frame_has_checksum_and_content_size():
    frame = pack_excerpt(EXCERPT)[1:]
    assert frame[4] & 0b100  # Content_Checksum_Flag, RFC 8878, 3.1.1.1.1
    assert zstd.get_frame_info(frame).decompressed_size == len(PAYLOAD)


def test_unpack_reads_version_2_and_ignores_unknown_keys():
    assert unpack_excerpt(b"\2" + zstd.compress(PAYLOAD + b"\0unknown\0value")) == EXCERPT


def test_unpack_reads_version_1():
    expected = Excerpt(header=b"To: a", subject="hello", text="body", file_names="a.pdf", markup="text/html")
    assert unpack_excerpt(zstd.compress(b"To: a\0hello\0body\0a.pdf\0text/html")) == expected


def test_unpack_rejects_truncated_data():
    packed = pack_excerpt(EXCERPT)
    for length in range(len(packed)):
        with pytest.raises(ValueError):
            unpack_excerpt(packed[:length])
