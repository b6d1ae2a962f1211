"""Splits a header from its body, and parses and decodes its fields, in time linear in the header size. Never raises."""

import binascii
import re
from collections.abc import Iterator, Set
from functools import cache
from itertools import islice

from mailfilter.message.mime.charsets import decode_text
from mailfilter.message.mime.transfer import decode_base64

# In bytes, for one field after white space is collapsed. RFC 5322 limits a line to 998 bytes.
MAX_FIELD_LENGTH = 16_384
# Fields that start beyond this offset are ignored. Postfix truncates one field at 100 KB.
MAX_HEADER_SIZE = 4 << 20
MAX_FIELD_COUNT = 500_000
# This many bytes at the end of a header, where the sender's fields are, are split into fields. Few headers are longer.
_MAX_SPLIT_SIZE = 32 << 10

_FIELD_NAME_PATTERN = rb"[!-9;-~]{1,200}+[ \t]{0,20}+:"
_HEADER_START_PATTERN = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:>?From |" + _FIELD_NAME_PATTERN + rb")|[ \t][^\n]*+\n" + _FIELD_NAME_PATTERN
)
_NON_FIELD_LINE_PATTERN = re.compile(rb"\n(?![ \t]|" + _FIELD_NAME_PATTERN + rb")")
_BLANK_LINE_PATTERN = re.compile(rb"\n\r?\n")
_CORE_FIELD_PATTERN = re.compile(rb"\n(?:content-t[\w-]+|subject|from|to|date|message-id|received|mime-version):", re.I)
ENCODED_WORD_PATTERN = re.compile(rb"=\?([^?\s]{0,60}+)\?([bq])\?([^?]*+(?:\?(?!=)[^?\s]*+){0,3}+)(?:\?=|$)", re.I)
FIELD_VALUE_PATTERN = rb"[ \t]*+:(.*+(?:\n[ \t].*+)*+)"
FIELD_END_PATTERN = re.compile(rb"\n(?![ \t])")
_ADDED_FIELD_PATTERN = (
    rb"(?i)\n(?:x-[\w-]++|status|content-length|lines|delivered-to|return-path|authentication-results)"
    + FIELD_VALUE_PATTERN
)


class Header:
    """A header. Only its end is split, into `last_fields`, so that a million fields use no more memory than `raw`.

    `last_names` are the lower-case names of `last_fields`.
    """

    __slots__ = ("_first_field_by_name", "last_fields", "last_names", "raw")

    def __init__(self, raw: bytes) -> None:
        """Parse `raw`, whose lines must end in LF."""
        raw = raw[:MAX_HEADER_SIZE].removeprefix(b"\xef\xbb\xbf")
        if len(raw) > MAX_FIELD_COUNT and (
            end := next(islice(FIELD_END_PATTERN.finditer(raw), MAX_FIELD_COUNT, None), None)
        ):
            raw = raw[: end.start()]
        self.raw = b"\n" + raw
        self.last_fields = FIELD_END_PATTERN.split(self.raw[-_MAX_SPLIT_SIZE:])
        self.last_names = [field.partition(b":")[0].lower().rstrip() for field in self.last_fields]
        self._first_field_by_name = dict(zip(reversed(self.last_names), reversed(self.last_fields), strict=True))

    def get(self, name: bytes) -> bytes:
        """Return the value of the first field with the lower-case `name`, still folded, or b""."""
        if len(self.raw) > _MAX_SPLIT_SIZE:  # the field may precede `last_fields`
            return next(self._iter_values(name), b"")
        return self._first_field_by_name.get(name, b"").partition(b":")[2]

    def get_all(self, name: bytes) -> list[bytes]:
        """Return the values of the first 100 fields with the lower-case `name`."""
        return list(islice(self._iter_values(name), 100))

    def select_fields(self, names: Set[bytes]) -> list[tuple[bytes, bytes]]:
        """Return the name and value of the fields with one of the lower-case `names`."""
        if len(self.raw) > _MAX_SPLIT_SIZE:
            return [(name, value) for name in names for value in self.get_all(name)]
        if names.isdisjoint(self.last_names):
            return []
        fields = zip(self.last_names, self.last_fields, strict=True)
        return [(name, field.partition(b":")[2]) for name, field in fields if name in names]

    def _iter_values(self, name: bytes) -> Iterator[bytes]:
        return (
            self.raw[field.start(1) : field.end()] for field in _compile_field_pattern(name).finditer(self.raw.lower())
        )


@cache
def _compile_field_pattern(name: bytes) -> re.Pattern[bytes]:
    """Compile the pattern for fields called `name`. A line with only the name matches as an empty field."""
    return re.compile(rb"\n%s(?:\n?[ \t]|[\r\v\f])*+(?::|(?=\n|\Z))(.*+(?:\n[ \t].*+)*+)" % re.escape(name))


def parse_header_and_body(raw: bytes) -> tuple[Header, bytes]:
    """Split the message `raw` into header and body, and convert its line endings to LF."""
    if 0x0D in raw:
        raw = normalize_line_endings(raw)
    header, body_start = split_header(raw)
    body = raw[body_start:]
    if body_start <= len(header):
        # If no blank line ends the header, mail clients add their fields above the body's first blank line.
        first_paragraph = body[:MAX_HEADER_SIZE].partition(b"\n\n")[0]
        body = re.sub(_ADDED_FIELD_PATTERN, b"", first_paragraph) + body[len(first_paragraph) :]
    return Header(header), body


def normalize_line_endings(raw: bytes) -> bytes:
    if 0x0A not in raw:
        return raw.replace(b"\r", b"\n")
    for _ in range(3):  # each repeated conversion to CRLF adds a CR
        if 0x0D in raw:
            raw = raw.replace(b"\r\n", b"\n")
    return raw


def split_header(raw: bytes) -> tuple[bytes, int]:
    """Return the header of `raw`, including any mbox From line, and the offset of the body."""
    if not _HEADER_START_PATTERN.match(raw):
        blank_line_length = 2 if raw.startswith(b"\r\n") else raw.startswith(b"\n")
        # A blank line before a complete header does not make the header empty.
        if not blank_line_length or not _CORE_FIELD_PATTERN.match(raw, blank_line_length - 1):
            return b"", blank_line_length
    non_field_line = _NON_FIELD_LINE_PATTERN.search(raw, 0, MAX_HEADER_SIZE)
    if non_field_line is None or non_field_line.end() > MAX_HEADER_SIZE - 1000:
        blank_line = _BLANK_LINE_PATTERN.search(raw)
        return (raw[: blank_line.start() + 1], blank_line.end()) if blank_line else (raw, len(raw))
    offset = non_field_line.start()
    blank_line = _BLANK_LINE_PATTERN.search(raw, offset, MAX_HEADER_SIZE)
    # A non-field line does not end the header if standard fields follow it. Otherwise it starts the body.
    if blank_line and (
        blank_line.start() == offset
        or _CORE_FIELD_PATTERN.search(raw[offset : blank_line.start()].partition(b"\n--")[0])
    ):
        return raw[: blank_line.start() + 1], blank_line.end()
    return raw[: non_field_line.end()], non_field_line.end()


def get_field_values(raw: bytes, name: bytes) -> list[bytes]:
    """Return the unfolded values of the first 100 fields called `name`, in header order."""
    matches = _compile_value_pattern(name).finditer(b"\n" + split_header(raw)[0][:MAX_HEADER_SIZE])
    return [field[1].translate(None, b"\r\n").strip() for field in islice(matches, 100)]


@cache
def _compile_value_pattern(name: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"\n(?i:%s)%s" % (re.escape(name), FIELD_VALUE_PATTERN))


def decode_field(value: bytes, charset: bytes = b"") -> str:
    """Decode the RFC 2047 encoded words and raw 8-bit text in `value`. `charset` is a hint for the raw text."""
    value = b" ".join(value.split(None, MAX_FIELD_LENGTH))[:MAX_FIELD_LENGTH]
    if 0x3F not in value:
        return _decode_raw_text(value, charset)
    leading_text, *groups = ENCODED_WORD_PATTERN.split(value)
    texts = [_decode_raw_text(leading_text, charset)]
    # Adjacent encoded words are joined before decoding, because senders split characters across them.
    run, run_label = b"", b""
    for label, encoding, data, trailing_text in zip(groups[::4], groups[1::4], groups[2::4], groups[3::4], strict=True):
        label = label.lower().partition(b"*")[0]
        # A subject prefix ends in a space. Decode it separately, so it cannot affect detection for a mislabeled word.
        if label != run_label or (label == b"utf-8" and run.endswith(b" ")):
            texts.append(decode_text(run, run_label))
            run, run_label = b"", label
        run += decode_base64(data) if encoding in b"Bb" else binascii.a2b_qp(data, header=True)
        if trailing_text.strip():
            texts += decode_text(run, run_label), _decode_raw_text(trailing_text, charset)
            run = b""
    return "".join(texts) + decode_text(run, run_label)


def parse_subject(raw: bytes) -> str:
    return decode_field(next(iter(get_field_values(raw, b"subject")), b""))


def _decode_raw_text(data: bytes, charset: bytes) -> str:
    return decode_text(data, b"" if data.isascii() or charset.lower().startswith(b"utf-16") else charset)
