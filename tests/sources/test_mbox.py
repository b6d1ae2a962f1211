import gzip
import mailbox
import os
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter.config.loading import load_settings
from mailfilter.errors import MailfilterError
from mailfilter.sources.discovery import read_batches
from mailfilter.sources.local import mbox
from tests.sources.folders import COMPRESSORS, FROM_LINE, list_entries, make_mbox, make_note, read_contents, write_file

A, B, C = make_note("a"), make_note("b"), make_note("c")


@pytest.mark.parametrize(
    "from_line",
    [
        "From MAILER-DAEMON Mon Jan  4 09:30:00 2027",
        "From - Mon Jan 04 09:30:00 2027",
        "From ",
        "From 1790000000000000001@xxx Mon Jan 04 09:30:00 +0000 2027",
        "From list at example.org  Mon Jan  4 09:30:00 2027",
        'From "a b"@example.org Mon Jan 4 09:30 CST 2027',
        "From a@example.org Mon Jan  4 09:30:00 2027 +0800",
        "From a@example.org Mon, 4 Jan 2027 09:30:00 +0800",
        "From a@example.org 2027-01-04T09:30:00Z",
        "From  Mon Jan  4 09:30:00 2027",
        "From a@example.org",
        f"From {'0a' * 20} Mon Sep 17 00:00:00 2001",
    ],
)
@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n"])
def test_from_line_variants_separate_messages(tmp_path, from_line, line_ending):
    file = write_file(
        tmp_path / "box", make_mbox(A, B, C, from_line=from_line.encode() + b"\n").replace(b"\n", line_ending)
    )
    assert read_contents(file) == [raw.replace(b"\n", line_ending) for raw in (A, B, C)]


@pytest.mark.parametrize(
    "text",
    [
        "From here on we meet on Fridays.",
        "From 09:30 to 11:00 in 2027\nNote: bring the keys",
        "From the archive:\nFrom: c@example.org\nDate: today\nSubject: old",
        "From c@example.org\nFrom: c@example.org\nSubject: old",
        "From c@example.org Mon Jan  4 09:30:00 2027\nis how such a line looks",
        "From c@example.org Mon Jan  4 09:30:00 2027\nSubject: a pasted heading",
        f"From {'0a' * 20} Mon Sep 17 00:00:00 2001\nFrom: c@example.org\nSubject: [PATCH] fix",
    ],
)
def test_unquoted_from_line_stays_in_body(tmp_path, text):
    ambiguous_message = make_note("tricky", body=f"first\n\n{text}\n\nlast")
    assert read_contents(write_file(tmp_path / "box", make_mbox(A, ambiguous_message, C))) == [A, ambiguous_message, C]
    [entry] = list_entries(write_file(tmp_path / "one", FROM_LINE + ambiguous_message))
    assert (entry.source, entry.raw) == (str(tmp_path / "one"), ambiguous_message)


def test_quoted_from_line_is_unquoted_once(tmp_path):
    file = write_file(tmp_path / "box", make_mbox(make_note("a", body="x\n>From me\n>>From you\n> From them"), B))
    assert read_contents(file) == [make_note("a", body="x\nFrom me\n>From you\n> From them"), B]


def test_valid_content_length_keeps_embedded_message_in_body(tmp_path):
    body = "forwarded:\n\n" + (FROM_LINE + B).decode() + "end"
    outer = make_note("outer", f"Content-Length: {len(body) + 1}\n", body)
    assert read_contents(write_file(tmp_path / "box", make_mbox(outer, C, outer))) == [outer, C, outer]


@pytest.mark.parametrize("length", ["0", "3", "60", "70000", "9" * 5000, "-1", "many"], ids=lambda text: text[:6])
def test_invalid_content_length_is_ignored(tmp_path, length):
    first = make_note("a", f"Content-Length: {length}\n")
    assert read_contents(write_file(tmp_path / "box", make_mbox(first, B, C))) == [first, B, C]


def test_bom_blank_lines_cr_endings_and_missing_separator_are_accepted(tmp_path):
    well_formed = make_mbox(A, B)
    unseparated = FROM_LINE + A + FROM_LINE + B
    for content in (
        b"\xef\xbb\xbf" + well_formed,
        b"\n\r\n" + well_formed,
        well_formed.replace(b"\n", b"\r"),
        unseparated,
    ):
        assert read_contents(write_file(tmp_path / "box", content)) == [A, B]


@pytest.mark.parametrize(
    ("headers", "unread"),
    [
        ("", True),
        ("Status: O\n", True),
        ("Status: RO\nX-Status: AF\n", False),
        ("X-Mozilla-Status: 0000\nStatus: RO\n", True),
        ("X-Mozilla-Status: 0003\nX-Mozilla-Status2: 10000000\nX-Mozilla-Status: 0008\n", False),
        ("X-Mozilla-Status: soon\n", True),
        ("X-Gmail-Labels: Inbox,Opened\n", False),
        ("X-Gmail-Labels: Inbox,Category Updates,\n Unread\n", True),
        ("X-Gmail-Labels: =?UTF-8?B?5pS25Lu2566xLOacquivuw==?=\n", True),
    ],
)
def test_unread_flag_is_parsed_from_header(tmp_path, headers, unread):
    file = write_file(tmp_path / "box", make_mbox(make_note("a", headers, body="x\nStatus: RO\nX-Status: D")))
    assert [entry.unread for entry in list_entries(file)] == [unread]


@pytest.mark.parametrize(
    "headers",
    [
        "X-Mozilla-Status: 0009\n",
        "X-Mozilla-Status: 0001\nX-Mozilla-Status2: 00200000\n",
        "Status: RO\nX-Status: DF\n",
        "X-IMAP: 1790000000 0000000003\nSubject: DON'T DELETE THIS MESSAGE -- FOLDER INTERNAL DATA\n",
    ],
)
def test_deleted_messages_are_skipped_but_numbered(tmp_path, headers):
    file = write_file(tmp_path / "box", make_mbox(A, make_note("gone", headers), C))
    assert [(entry.source, entry.raw) for entry in list_entries(file)] == [(f"{file}:1", A), (f"{file}:3", C)]


def test_location_hash_survives_appends_flags_and_compaction_but_not_edits_or_moves(tmp_path):
    def list_location_hashes(name, content):
        return [entry.location_hash for entry in list_entries(write_file(tmp_path / name, content), with_hashes=True)]

    hash_a, hash_b = list_location_hashes("box", make_mbox(A, B).removesuffix(b"\n"))
    assert list_location_hashes("box", make_mbox(A, B, C))[:2] == [hash_a, hash_b]
    assert list_location_hashes(
        "box", make_mbox(B.replace(b"\n\n", b"\nStatus: RO\nContent-Length: 8\nLines: 1\n\n"))
    ) == [hash_b]
    assert list_location_hashes("box", make_mbox(make_note("b", "X-Mozilla-Status: 0001\n"))) == [hash_b]
    assert (
        len(
            {
                0,
                hash_a,
                hash_b,
                *list_location_hashes("box", make_mbox(make_note("b", body="see me"))),
                *list_location_hashes("other", make_mbox(B)),
            }
        )
        == 5
    )


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_multi_member_compression_is_read_and_truncation_raises(tmp_path, compress):
    compressed = compress(make_mbox(A, B)) + compress(make_mbox(C))
    assert read_contents(write_file(tmp_path / "box", compressed)) == [A, B, C]
    with pytest.raises(MailfilterError, match="box: its compressed data is truncated"):
        read_contents(write_file(tmp_path / "box", compressed[:-20]))


def test_large_mbox_is_streamed(tmp_path):
    file = write_file(
        tmp_path / "box.gz", gzip.compress(make_mbox(*[make_note("a", body="word " * 20_000)] * 100), 1) * 10
    )
    tracemalloc.start()
    entry_count = sum(len(batch.entries) for batch in read_batches(str(file), load_settings(), with_hashes=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert entry_count == 1000
    assert peak < 16 << 20


@pytest.mark.parametrize("filler", ["x", "From me\n"])
def test_oversized_message_is_truncated_and_next_message_is_read(tmp_path, monkeypatch, filler):
    monkeypatch.setattr(mbox, "MAX_MESSAGE_LENGTH", 100_000)
    long_message = make_note("long", body=filler * (1_000_000 // len(filler)))
    assert read_contents(write_file(tmp_path / "box", make_mbox(long_message, B))) == [
        long_message[: 100_000 - len(FROM_LINE)],
        B,
    ]


@pytest.mark.skipif(not hasattr(os, "O_NOATIME"), reason="needs Linux")
def test_reading_preserves_access_time(tmp_path):
    file = write_file(tmp_path / "box", make_mbox(A, B))
    os.utime(file, (1000, 2000))
    assert read_contents(file) == [A, B]
    assert (file.stat().st_atime, file.stat().st_mtime) == (1000, 2000)


LINES = st.sampled_from(["", "text", "From me", "Subject: x", "From: c@example.org", FROM_LINE.decode().strip()])


@given(st.lists(st.lists(LINES, max_size=8), min_size=1, max_size=5), st.integers(1, 300))
def test_standard_library_mbox_round_trips_at_any_chunk_size(tmp_path_factory, bodies, chunk_size):
    messages = [make_note("a", body="\n".join(lines)) for lines in bodies]
    file = tmp_path_factory.mktemp("mbox") / "box"
    writer = mailbox.mbox(file)
    for raw in messages:
        writer.add(raw)
    writer.close()
    data = file.read_bytes()
    remaining_chunks = (data[start : start + chunk_size] for start in range(100, len(data), chunk_size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mbox, "_LOOKAHEAD_BYTES", 100)
        assert [message.raw for message in mbox.split_messages(data[:100], remaining_chunks)] == messages


@given(st.lists(LINES.map(str.encode) | st.binary(max_size=20) | st.just(b"Content-Length: 70")))
def test_arbitrary_bytes_after_first_header_are_accepted(lines):
    messages = list(mbox.split_messages(FROM_LINE + b"From: a@example.org\n" + b"\n".join(lines), iter(())))
    assert messages[0].raw.startswith(b"From: a@example.org\n")
    assert len(messages) <= 1 + sum(line.count(b"From ") for line in lines)
