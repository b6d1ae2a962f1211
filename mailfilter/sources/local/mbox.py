"""Splits an mbox stream into messages, buffering one at a time.

Not every writer quotes the `From ` lines of a body. Such a line therefore starts a message only if it has a date, is
followed by a mail header, and is not inside a body whose Content-Length is verified.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from mailfilter.message.headers.parsing import MAX_HEADER_SIZE
from mailfilter.sources.local.content import CHUNK_SIZE, MAX_MESSAGE_LENGTH

_FIELD = rb"[!-9;-~]{1,200}[ \t]?:"
_TIME = rb"\d\d?:\d\d(?::\d\d)?"
_ZONES = rb"(?: +(?:[A-Z]{1,5}|[A-Z]{0,3}[-+]\d\d:?\d\d|\(\w+\))){0,2}"
_DATE = rb"(?:%b%b +\d{4}|\d{4}(?:-\d\d-\d\d)?[ T]%b)%b" % (_TIME, _ZONES, _TIME, _ZONES)
# Some Thunderbird releases write nothing after "From ".
_FROM_LINE = rb"From (?:.{0,300}? %b(?: remote from \S+)?|-?)[ \r]*\n(?:>From .*\n)?" % _DATE
_GIT_PATCH = rb"From \w{40,64} Mon Sep 17 00:00:00 2001"
_STORED_FIELD = rb"(?i:return-path|received|from|date|message-id|delivered-to|status|x-[\w-]+):"
_STRICT_START_PATTERN = re.compile(
    rb"(?!%b)%b(?:(?:%b|[ \t]).*\n)*?%b" % (_GIT_PATCH, _FROM_LINE, _FIELD, _STORED_FIELD)
)
# For an mbox whose first message fails the strict pattern: one written by a script, or a patch series.
_LENIENT_START_PATTERN = re.compile(rb"(?:%b|From \S+[ \r]*\n|From \S+ +\d.{0,60}\n)%b" % (_FROM_LINE, _FIELD))
is_mbox_start = re.compile(rb"From (?![ \t]*:).*\n(?:>From .*\n)?" + _FIELD).match
_LOOKAHEAD_BYTES = 16_384
_MONTHS = b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()
_FROM_DATE_PATTERN = re.compile(rb" ([A-Z][a-z]{2}) +(\d\d?) +(\d\d?):(\d\d)(?::(\d\d))?%b +(\d{4})" % _ZONES)

_BLANK_LINE_PATTERN = re.compile(rb"\n\r?\n")
_LINE_ENDINGS_PATTERN = re.compile(rb"[\r\n]{0,4}")
_QUOTED_FROM_PATTERN = re.compile(rb"\n>(?=>*From )")
# Fields that mail clients add to a stored message, and rewrite when it is read or filed.
_METADATA_FIELD_PATTERN = re.compile(
    rb"\n((?i:status|lines|content-length|x-(?:status|mozilla-\w+|gmail-labels|keywords|uid|imap(?:base)?)))"
    rb":(.*(?:\n[ \t].*)*)"
)


class MboxMessage(NamedTuple):
    """A message without its `From ` line. `metadata_fields` maps each lowercase field name to its first value."""

    raw: bytes
    header_end: int
    metadata_fields: dict[bytes, bytes]
    from_line: bytes

    def parse_arrival_time(self) -> float:
        """Return the time in the `From ` line as a Unix timestamp, assuming UTC, or 0 if it is missing or invalid."""
        if not (match := _FROM_DATE_PATTERN.search(self.from_line[:400])):
            return 0.0
        month, day, hour, minute, second, year = match.groups(b"0")
        try:
            time_of_day = int(hour), int(minute), int(second)
            return datetime(int(year), _MONTHS.index(month) + 1, int(day), *time_of_day, tzinfo=UTC).timestamp()
        except ValueError:
            return 0.0

    def get_stable_content(self) -> bytes:
        """Return the bytes that are unaffected when a mail client changes flags or appends the next message."""
        if not self.metadata_fields:
            return self.raw.rstrip(b"\r\n")
        header = _METADATA_FIELD_PATTERN.sub(b"", b"\n" + self.raw[: self.header_end])
        return (header + self.raw[self.header_end :])[1:].rstrip(b"\r\n")


def split_messages(head: bytes, remaining_chunks: Iterator[bytes]) -> Iterator[MboxMessage]:
    """Split a stream into messages. `head` is its first chunk, which `is_mbox_start` has accepted."""
    return _MboxSplitter(head, remaining_chunks).iter_messages()


class _MboxSplitter:
    """The buffer always begins at the `From ` line of the next message."""

    def __init__(self, head: bytes, remaining_chunks: Iterator[bytes]) -> None:
        self._buffer = bytearray(head)
        self._remaining_chunks = remaining_chunks
        self._start_pattern = _STRICT_START_PATTERN if _STRICT_START_PATTERN.match(head) else _LENIENT_START_PATTERN

    def iter_messages(self) -> Iterator[MboxMessage]:
        buffer = self._buffer
        while buffer:
            end = self._find_next_start()
            header_start = buffer.find(b"\n") + 1
            blank_line = _BLANK_LINE_PATTERN.search(buffer, header_start, min(end, MAX_HEADER_SIZE))
            header_end, body_start = blank_line.span() if blank_line else (min(end, MAX_HEADER_SIZE), end)
            field_pairs = _METADATA_FIELD_PATTERN.findall(buffer, header_start - 1, header_end)
            metadata_fields = {name.lower(): value.strip() for name, value in reversed(field_pairs)}
            content_length = metadata_fields.get(b"content-length", b"")
            if (
                content_length.isdigit()
                and len(content_length) < 10
                and end < body_start + int(content_length) < MAX_MESSAGE_LENGTH
            ):
                end = self._find_start_after(body_start + int(content_length)) or end
            separator_length = 2 if buffer.endswith(b"\n\r\n", 0, end) else buffer.endswith(b"\n\n", 0, end)
            raw = bytes(memoryview(buffer)[header_start : min(end - separator_length, MAX_MESSAGE_LENGTH)])
            from_line = bytes(buffer[:header_start])
            del buffer[:end]
            if b">From " in raw:
                raw = _QUOTED_FROM_PATTERN.sub(b"\n", raw)
            yield MboxMessage(raw, header_end - header_start, metadata_fields, from_line)

    def _find_next_start(self) -> int:
        """Return the offset of the second message in the buffer, or of the end of the stream."""
        buffer = self._buffer
        offset = 0
        while True:
            if offset > MAX_MESSAGE_LENGTH + CHUNK_SIZE:
                del buffer[MAX_MESSAGE_LENGTH:offset]
                offset = MAX_MESSAGE_LENGTH
            if line_start := buffer.find(b"\nFrom ", offset) + 1:
                if self._is_message_start(line_start):
                    return line_start
                offset = line_start
            else:
                offset = max(offset, len(buffer) - len(b"From "))
                if not self._fill_buffer(len(buffer) + 1):
                    return len(buffer)

    def _find_start_after(self, body_end: int) -> int:
        """Return the offset of the next message or the end of the stream if it directly follows `body_end`, else 0."""
        self._fill_buffer(body_end + _LOOKAHEAD_BYTES)
        line_endings = _LINE_ENDINGS_PATTERN.match(self._buffer, body_end)
        if (
            line_endings
            and body_end <= len(self._buffer)
            and (line_endings.end() == len(self._buffer) or self._is_message_start(line_endings.end()))
        ):
            return line_endings.end()
        return 0

    def _is_message_start(self, offset: int) -> bool:
        self._fill_buffer(offset + _LOOKAHEAD_BYTES)
        return self._start_pattern.match(self._buffer, offset, offset + _LOOKAHEAD_BYTES) is not None

    def _fill_buffer(self, size: int) -> bool:
        while len(self._buffer) < size:
            chunk = next(self._remaining_chunks, None)
            if chunk is None:
                return False
            self._buffer += chunk
        return True
