"""Parses a message's MIME tree in one iterative pass, and lists its leaves.

Never raises. An unclosed multipart ends with its parent, and one whose boundary never occurs becomes plain text.
Once the parse budget is exhausted, the rest of the message also becomes plain text.
"""

import re
from typing import NamedTuple

from mailfilter.message.headers.parameters import parse_content_type, parse_file_name
from mailfilter.message.headers.parsing import (
    FIELD_VALUE_PATTERN,
    MAX_FIELD_LENGTH,
    MAX_HEADER_SIZE,
    Header,
    decode_field,
    split_header,
)
from mailfilter.message.html.links import LinkOrigin
from mailfilter.message.mime.transfer import decode_transfer_encoding

# In bytes of part headers. Each part, parameter and candidate delimiter line has an additional cost.
MAX_PARSE_BUDGET = 12_000_000
# Small messages are classified in the daemon's event loop, where they must not block other messages.
_BASE_PARSE_BUDGET = 250_000
# Larger messages get this much more budget for each 128 KB.
_PARSE_BUDGET_PER_128_KB = 1_000_000
MAX_FORWARDED_SUBJECT_COUNT = 100
# Limits for forwarded messages and multiparts in base64 or quoted-printable, which RFC 2045 forbids.
MAX_ENCODED_SIZE = 16 << 20
MAX_ENCODED_DEPTH = 10

_PART_COST = 200
_STEP_COST = 30
_PART_FIELD_PATTERN = re.compile(
    rb"\n(content-(?:type|transfer-encoding|disposition)|subject)" + FIELD_VALUE_PATTERN, re.I
)
_PART_HEADER_END_PATTERN = re.compile(rb"\n(?:\n|--)")
_FIRST_DELIMITER_PATTERN = re.compile(rb"\n--([^\n]{1,200}+)\n[Cc]ontent-")
MESSAGE_TYPES = (b"message/rfc822", b"message/global")
_MIME_FIELDS = (b"content-type", b"content-transfer-encoding", b"content-disposition")
_ENCODING_PREFIXES = (b"base64", b"quoted")
_TEXT_PLAIN = b"text/plain"

type HeaderFields = dict[bytes, bytes]
# The offsets of a multipart/alternative and of one of its branches. (0, 0) outside any multipart/alternative.
type AlternativeKey = tuple[int, int]


class Part(NamedTuple):
    """`body` is still transfer-encoded. `file_name_fields` are the field values that may contain a file name."""

    media_type: bytes
    charset: bytes
    encoding: bytes
    file_name_fields: tuple[bytes, ...]
    is_attachment: bool
    alternative: AlternativeKey
    # Whether a trailing space joins a line to the next and is removed (DelSp, RFC 3676).
    flowed: bool
    body: bytes
    # Set on a part that was extracted from a file: the origin of the links in `body`.
    origin: LinkOrigin | None = None

    @property
    def link_origin(self) -> LinkOrigin:
        return self.origin or ("attachment" if self.is_attachment else "body")

    @property
    def is_text(self) -> bool:
        return self.media_type.startswith((b"text/", b"message/"))

    @property
    def file_name(self) -> str:
        return next(filter(None, map(parse_file_name, self.file_name_fields)), "")


class Segment(NamedTuple):
    """Either a part's header or the bytes up to the next delimiter. `depth` counts the enclosing multiparts."""

    depth: int
    header: bytes = b""
    encoding: bytes = b""
    body: bytes | None = None


class MimeTree(NamedTuple):
    leaves: list[Part]
    segments: list[Segment]
    # False if the parse budget was exhausted. The last leaf then contains the rest of the message.
    is_complete: bool = True
    # The parse budget that was consumed.
    cost: int = 0


class _Multipart(NamedTuple):
    boundary: bytes
    media_type: bytes
    offset: int
    alternative: AlternativeKey
    # The common prefix of the delimiters of this multipart and all enclosing ones.
    delimiter_prefix: bytes


def parse_mime_tree(header: Header, body: bytes, budget: int = 0) -> MimeTree:
    """Parse `body`, whose lines must end in LF. If `budget` is 0, it is derived from the size of `body`."""
    part, boundary = _build_part({name: header.get(name) for name in _MIME_FIELDS}, _TEXT_PLAIN, (0, 0), body)
    if part.media_type.startswith(b"multipart/"):
        if part.encoding.startswith(b"base64") and len(body) < MAX_ENCODED_SIZE and b"--" not in body:
            part = _decode_part(part)
        body_prefix = b"\n" + part.body[:10_000]
        if (not boundary or b"--" + boundary + b"\n" not in body_prefix) and (
            first_delimiter := _FIRST_DELIMITER_PATTERN.search(body_prefix)
        ):
            boundary = boundary if boundary and b"\n--" + boundary in b"\n" + part.body else first_delimiter[1].rstrip()
    elif part.media_type not in MESSAGE_TYPES:
        return MimeTree([part], [Segment(0, b"", part.encoding, body)])
    budget = min(budget or _BASE_PARSE_BUDGET + _PARSE_BUDGET_PER_128_KB * (len(body) >> 17), MAX_PARSE_BUDGET)
    parser = _MimeParser(budget)
    parser.parse(part, boundary, 0)
    return MimeTree(parser.leaves, parser.segments, parser.remaining_budget > 0, budget - parser.remaining_budget)


class _MimeParser:
    """Parses each part's header in place, so that no nested body is scanned or copied twice."""

    def __init__(self, budget: int) -> None:
        self.leaves: list[Part] = []
        self.segments: list[Segment] = []
        self.remaining_budget = budget
        self._subjects_left = MAX_FORWARDED_SUBJECT_COUNT
        self._encoded_bytes_left = MAX_ENCODED_SIZE

    def parse(self, root: Part, boundary: bytes, encoded_depth: int) -> None:
        text, start = b"\n" + root.body, 1
        part: Part | None = root
        boundaries = _BoundaryStack()
        while self.remaining_budget > 0:
            if part and part.media_type in MESSAGE_TYPES and not part.encoding.startswith(_ENCODING_PREFIXES):
                fields, start = self._parse_header(text, start, len(boundaries.stack))
                part, boundary = _build_part(fields, _TEXT_PLAIN, part.alternative)
                self._add_subject(fields, part)
                continue
            if part and boundary:
                boundaries.push(boundary, part, start)
            end, delimiter_end, is_closing, depth = self._find_next_delimiter(text, start, boundaries)
            # A preamble is not displayed, unless the multipart's first delimiter is missing.
            if part and not (boundary and depth == len(boundaries.stack) - 1 and not is_closing):
                self._add_part(Part(*part[:-2], text[start:end]), len(boundaries.stack), encoded_depth)
            elif end > start:
                self.segments.append(Segment(len(boundaries.stack), body=text[start:end]))
            part, boundary, start = None, b"", delimiter_end
            if depth < 0:
                break
            parent = boundaries.stack[depth]
            boundaries.truncate(depth if is_closing else depth + 1)
            if not is_closing:
                is_alternative = parent.media_type == b"multipart/alternative" and not parent.alternative[0]
                default_media_type = MESSAGE_TYPES[0] if parent.media_type == b"multipart/digest" else _TEXT_PLAIN
                fields, start = self._parse_header(text, delimiter_end, len(boundaries.stack))
                alternative = (parent.offset, delimiter_end) if is_alternative else parent.alternative
                part, boundary = _build_part(fields, default_media_type, alternative)
        if start < len(text):
            self.leaves.append(Part(_TEXT_PLAIN, b"", b"", (), False, (0, 0), False, text[start:]))
            self.segments.append(Segment(0, body=self.leaves[-1].body))

    def _parse_header(self, text: bytes, start: int, depth: int) -> tuple[HeaderFields, int]:
        """Return the MIME fields and Subject of the header at offset `start`, and the offset of the body."""
        self.remaining_budget -= _PART_COST
        if text.startswith(b"\n", start):
            self.segments.append(Segment(depth))
            return {}, start + 1
        header_end = _PART_HEADER_END_PATTERN.search(text, start - 1, start + MAX_HEADER_SIZE)
        scanned = text[
            start : header_end.start() + 1 + (header_end[0] == b"\n\n") if header_end else start + MAX_HEADER_SIZE
        ]
        header, length = split_header(scanned)
        self.segments.append(Segment(depth, header))
        self.remaining_budget -= len(scanned) + _STEP_COST * header.count(b"=")
        return {
            name.lower(): value for name, value in _PART_FIELD_PATTERN.findall(b"\n" + header)[::-1]
        }, start + length

    def _find_next_delimiter(self, text: bytes, start: int, boundaries: _BoundaryStack) -> tuple[int, int, bool, int]:
        """Return the next delimiter's start, end, whether it is closing, and its multipart's depth (-1 if none)."""
        end = start - 1
        while boundaries.stack and (offset := text.find(boundaries.stack[-1].delimiter_prefix, end)) >= 0:
            if self.remaining_budget <= 0:
                return offset, offset, False, -1
            self.remaining_budget -= _STEP_COST
            if (end := text.find(b"\n", offset + 1)) < 0:
                end = len(text)
            name = text[offset + 3 : end].rstrip()
            depths = boundaries.depths.get(name)
            is_closing = not depths and name.endswith(b"--")
            if depths := boundaries.depths.get(name[:-2]) if is_closing else depths:
                return offset, end + 1, is_closing, depths[-1]
        return len(text), len(text), False, -1

    def _add_subject(self, fields: HeaderFields, part: Part) -> None:
        if self._subjects_left and (subject := fields.get(b"subject")):
            self._subjects_left -= 1
            text = decode_field(subject[:1000], part.charset).encode()
            self.leaves.append(Part(_TEXT_PLAIN, b"utf-8", b"", (), False, part.alternative, False, text))

    def _add_part(self, part: Part, depth: int, encoded_depth: int) -> None:
        is_within_limits = encoded_depth < MAX_ENCODED_DEPTH and len(part.body) < self._encoded_bytes_left
        if part.media_type in MESSAGE_TYPES and is_within_limits:
            self._encoded_bytes_left -= max(len(part.body), 10_000)
            self.parse(_decode_part(part), b"", encoded_depth + 1)
        else:
            self.segments.append(Segment(depth, b"", part.encoding, part.body))
            self.leaves.append(
                part._replace(media_type=_TEXT_PLAIN) if part.media_type.startswith(b"multipart/") else part
            )


class _BoundaryStack:
    """The open multiparts, outermost first, with their depths by boundary."""

    def __init__(self) -> None:
        self.stack: list[_Multipart] = []
        self.depths: dict[bytes, list[int]] = {}

    def push(self, boundary: bytes, part: Part, offset: int) -> None:
        prefix = b"\n--" + boundary[:20]
        while self.stack and not self.stack[-1].delimiter_prefix.startswith(prefix):
            prefix = prefix[:-1]
        self.depths.setdefault(boundary, []).append(len(self.stack))
        self.stack.append(_Multipart(boundary, part.media_type, offset, part.alternative, prefix))

    def truncate(self, count: int) -> None:
        while len(self.stack) > count:
            self.depths[self.stack.pop().boundary].pop()


def _decode_part(part: Part) -> Part:
    return part._replace(body=decode_transfer_encoding(part.body, part.encoding).replace(b"\r\n", b"\n"), encoding=b"")


def _build_part(
    fields: HeaderFields, default_media_type: bytes, alternative: AlternativeKey, body: bytes = b""
) -> tuple[Part, bytes]:
    """Return the part that `fields` describe, and its boundary if it is a multipart."""
    content_type = fields.get(b"content-type", b"")[:MAX_FIELD_LENGTH]
    disposition = fields.get(b"content-disposition", b"")[:MAX_FIELD_LENGTH]
    media_type, charset, boundary, has_file_name, flowed = parse_content_type(content_type)
    file_name_fields = (disposition, content_type) if has_file_name or 0x3D in disposition else ()
    is_attachment = bool(disposition) and disposition.lstrip().lower().startswith(b"attachment")
    encoding = fields.get(b"content-transfer-encoding", b"")[:100].strip(b' \t\n"').lower()
    return Part(
        media_type or default_media_type, charset, encoding, file_name_fields, is_attachment, alternative, flowed, body
    ), boundary
