import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter.delivery.wire import decode_smtp_data, encode_smtp_data, parse_original_recipient, parse_smtp_path

TEXT = st.lists(st.sampled_from([b".", b"\r", b"\n", b"\r\n", b"a"])).map(b"".join)
LINES = st.lists(st.lists(st.sampled_from([b".", b"a", b"\0", b"\ra"])).map(lambda line: b"".join(line) + b"\r\n"))


@given(TEXT)
def test_encoded_data_has_no_premature_terminator(raw):
    data = encode_smtp_data(raw)
    assert re.split(rb"\r\n|\r|\n", data).index(b".") == len(data.splitlines()) - 1
    assert (b"\r\n" + data).endswith(b"\r\n.\r\n")
    assert data.count(b"\n") == data.count(b"\r\n")


@given(LINES)
def test_crlf_lines_round_trip_unchanged(lines):
    stuffed = b"".join(b"." + line if line.startswith(b".") else line for line in lines)
    assert encode_smtp_data(b"".join(lines)) == stuffed + b".\r\n"
    assert decode_smtp_data(b"\r\n" + stuffed) == b"".join(lines)


def test_only_doubled_dots_are_unstuffed_after_bare_lf():
    assert decode_smtp_data(b"\r\n.a\n.\n..b\n.c\r\r\n..d\r\n") == b"a\r\n.\r\n.b\r\n.c\r\r\n.d\r\n"


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (b"<>", (b"", [])),
        (b" <a@b> SIZE=1 BODY=7BIT", (b"a@b", [b"SIZE=1", b"BODY=7BIT"])),
        (rb'<"a> \" b"@c> RET=HDRS', (rb'"a> \" b"@c', [b"RET=HDRS"])),
        (b'<a"b@c>', (b'a"b@c', [])),
        (b"a@b SIZE=1", (b"a@b", [b"SIZE=1"])),
        (b"<a@b", None),
        (b"", None),
    ],
)
def test_smtp_path_is_split_into_address_and_parameters(argument, expected):
    assert parse_smtp_path(argument) == expected


def test_original_recipient_is_decoded():
    assert parse_original_recipient([b"NOTIFY=NEVER", b"ORCPT=RFC822;a+2Bb+3d@example.net"]) == b"a+b=@example.net"
    assert parse_original_recipient([b"ORCPT=x400;a", b"NOTIFY=NEVER"]) == b""
