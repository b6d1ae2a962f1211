"""Inserts our header fields at the top of a raw message, and removes incoming fields with the same names.

No other byte changes, unless a subject prefix is set. Time and memory are linear in the message size. Never raises.
"""

import re
from binascii import b2a_base64
from typing import Literal, NamedTuple
from urllib.parse import quote

from mailfilter.message.headers.parsing import FIELD_VALUE_PATTERN, decode_field

# X-Spam-Status is never folded, so that a rule that reads one line sees every symbol, and must fit SMTP's 998 bytes.
# Many signals exclude each other, so real messages stay far below this.
MAX_SYMBOLS_LENGTH = 920
MAX_STAR_COUNT = 50
MAX_NOTE_LENGTH = 200

_OWN_NAME_REGEX = rb"x-(?:spam-(?:flag|level|status)|mailfilter)"
_OWN_NAME_PATTERN = re.compile(_OWN_NAME_REGEX, re.I)
_OWN_FIELDS_PATTERN = re.compile(rb"^(?:" + _OWN_NAME_REGEX + FIELD_VALUE_PATTERN + rb"\n?)++", re.I | re.M)
_MAILFILTER_FIELDS_PATTERN = re.compile(rb"^(?:x-mailfilter" + FIELD_VALUE_PATTERN + rb"\n?)++", re.I | re.M)
_OWN_FIELD_AFTER_CR_PATTERN = re.compile(rb"\r(?=" + _OWN_NAME_REGEX + rb"[ \t]*+:)..", re.I)
_SUBJECT_PATTERN = re.compile(rb"^subject[ \t]*+:(.*?)(?=\r?\n(?![ \t])|\Z)", re.I | re.M | re.S)
_BLANK_LINE_PATTERN = re.compile(rb"\n\r?\n")
_MBOX_LINE_PATTERN = re.compile(rb"(?:\xef\xbb\xbf)?(?:>?From (?![ \t]*+:)[^\n]*+\n)?")
_FIELD_END_PATTERN = re.compile(rb"\n(?![ \t])")
_FIELD_START_PATTERN = re.compile(rb"[!-9;-~]++[ \t]*+:")


class Tag(NamedTuple):
    """The content of our fields. `notes` follow the reason in X-Mailfilter, and `subject_prefix` precedes the Subject.

    `write_mode` selects the fields to write: `all`, only X-Mailfilter for `shadow`, or `none` for outgoing mail.
    `flagged_upstream` keeps the message marked as spam because an upstream filter flagged it. `rules` are the names of
    the rules that applied.
    """

    score: float
    threshold: float
    verdict: str
    reason: str
    notes: tuple[tuple[str, str], ...] = ()
    subject_prefix: str = ""
    signals: tuple[str, ...] = ()
    write_mode: Literal["all", "shadow", "none"] = "all"
    flagged_upstream: bool = False
    rules: tuple[str, ...] = ()

    def get_rounded_scores(self) -> tuple[float, float]:
        """Return the score and the threshold to one decimal place.

        Consumers compare the two, so the rounded score stays below the threshold unless the verdict is spam.
        """
        score, threshold = round(self.score, 1), round(self.threshold, 1)
        return (score if self.verdict == "spam" else min(score, round(threshold - 0.1, 1))) + 0.0, threshold

    def get_reported_result(self) -> tuple[bool, float, float]:
        """Return (is spam, score, threshold) for a caller that acts on them.

        Unless `write_mode` is `all`, the caller must not act, so the result is not spam and the score is 0.
        """
        score, threshold = self.get_rounded_scores()
        return (self.verdict == "spam", score, threshold) if self.write_mode == "all" else (False, 0.0, threshold)

    def list_symbols(self) -> list[str]:
        """Return the names for SpamAssassin's rule list: the verdict's, the rules' and then the signals'."""
        names = ["GTUBE" if self.reason == "gtube" else f"MAILFILTER_{self.verdict}"]
        if self.reason == "rule":  # for training, where only the X-Spam fields reach the mailbox
            names.append("MAILFILTER_RULE")
        names += [*map(quote, self.rules), *self.signals]
        if self.flagged_upstream:
            names.append("FLAGGED_EARLIER")
        if self.write_mode == "shadow":
            names.append("SHADOW")
        return [name.upper().replace("-", "_") for name in names]

    def build_fields(self) -> list[tuple[bytes, bytes]]:
        """Return the (name, value) pairs to insert. Each value includes its leading space."""
        if self.write_mode == "none":
            return []
        mailfilter_value = f" {self.verdict}; reason={self.reason}"
        for key, text in self.notes:
            mailfilter_value += f"; {key}={quote(text, safe=' !$&*+,/:@[]', errors='replace')[:MAX_NOTE_LENGTH]}"
        if self.subject_prefix:
            mailfilter_value += f"; prefix={quote(self.subject_prefix, safe='')}"
        if self.write_mode == "shadow":
            return [(b"X-Mailfilter", mailfilter_value.encode())]
        score, threshold = self.get_rounded_scores()
        flagged = self.verdict == "spam" or self.flagged_upstream
        symbols = f"{','.join(self.list_symbols())},"[:MAX_SYMBOLS_LENGTH].rpartition(",")[0]
        status = f"score={score:.1f} required={threshold:.1f} tests={symbols} autolearn=no"
        fields = [
            (b"X-Spam-Flag", b" YES"),
            (b"X-Spam-Level", b" " + b"*" * int(max(0, min(score, MAX_STAR_COUNT)))),
            (b"X-Spam-Status", f" {'Yes' if flagged else 'No'}, {status}".encode()),
            (b"X-Mailfilter", mailfilter_value.encode()),
        ]
        return fields if flagged else fields[1:]

    def should_replace(self, name: bytes) -> bool:
        """Return whether an incoming field called `name` must be removed."""
        return (
            is_own_field(name)
            if self.write_mode == "all"
            else self.write_mode == "shadow" and name.lower() == b"x-mailfilter"
        )


def add_tag(raw: bytes, tag: Tag) -> bytes:
    if tag.write_mode == "none":
        return raw
    if b"\n" not in raw and b"\r" in raw:
        return add_tag(raw.replace(b"\r", b"\n"), tag).replace(b"\n", b"\r")
    insertion_offset = _find_insertion_offset(raw)
    line_end = max(raw.find(b"\n", insertion_offset), 0) or raw.find(b"\n")
    newline = b"\r\n" if raw[line_end - 1 : line_end + 1] == b"\r\n" else b"\n"
    header_end = find_header_end(raw, insertion_offset)
    header = (
        _remove_own_fields(raw[insertion_offset:header_end])
        if tag.write_mode == "all"
        else _replace_matches(_MAILFILTER_FIELDS_PATTERN, b"", raw[insertion_offset:header_end])
    )
    fields = tag.build_fields()
    if tag.subject_prefix:
        if subject := _SUBJECT_PATTERN.search(header):
            header = (
                header[: subject.start(1)]
                + add_subject_prefix(subject[1], tag.subject_prefix)
                + header[subject.end() :]
            )
        else:
            fields.append((b"Subject", add_subject_prefix(b"", tag.subject_prefix)))
    own_fields = b"".join([name + b":" + value + newline for name, value in fields])
    # In a message with no header, indented text would be parsed as a continuation of our last field.
    separator = newline if header.startswith((b" ", b"\t")) else b""
    return b"".join((raw[:insertion_offset], own_fields, separator, header, memoryview(raw)[header_end:]))


def remove_tag(raw: bytes) -> bytes:
    """Remove our fields from `raw` before scoring. A forged X-Mailfilter could declare Subject words to be a prefix."""
    end = find_header_end(raw)
    header = raw[:end]
    return raw if (cleaned := _remove_own_fields(header)) == header else cleaned + raw[end:]


def find_header_end(raw: bytes, start: int = 0) -> int:
    """Return the offset of the first blank line from `start`. Delivery agents match rules on every line before it."""
    if raw.startswith((b"\n", b"\r\n"), start):
        return start
    blank_line = _BLANK_LINE_PATTERN.search(raw, start)
    return blank_line.start() + 1 if blank_line else len(raw)


def is_own_field(name: bytes) -> bool:
    return bool(_OWN_NAME_PATTERN.fullmatch(name))


def escape_own_fields(text: bytes) -> bytes:
    """Rename our fields where they follow a bare CR, which only some parsers treat as a line ending."""
    return _replace_matches(_OWN_FIELD_AFTER_CR_PATTERN, b"\rX-Old-", text)


def add_subject_prefix(subject: bytes, prefix: str) -> bytes:
    """Return the raw field value `subject` with `prefix` prepended, unless it already starts with `prefix`."""
    if decode_field(subject).startswith(prefix):
        return subject
    if prefix.isascii() and "=?" not in prefix:
        words = [prefix.encode()]
    else:
        # RFC 2047: the space between two encoded words is dropped (6.2), and a word holds 75 bytes (2).
        text = prefix + " " if subject.lstrip().startswith(b"=?") else prefix
        chunks = (text[start : start + 11].encode() for start in range(0, len(text), 11))
        words = [b"=?utf-8?b?" + b2a_base64(chunk, newline=False) + b"?=" for chunk in chunks]
    return b" " + b" ".join(words) + (b" " if subject[:1].strip() else b"") + subject


def _remove_own_fields(header: bytes) -> bytes:
    lowercase_header = header.lower()
    if b"x-spam-" not in lowercase_header and b"x-mailfilter" not in lowercase_header:
        return header
    del lowercase_header
    return escape_own_fields(_replace_matches(_OWN_FIELDS_PATTERN, b"", header))


def _replace_matches(pattern: re.Pattern[bytes], replacement: bytes, text: bytes) -> bytes:
    """Return `pattern.sub(replacement, text)`, without the roughly 200 bytes that `sub` allocates for each match."""
    result, position = bytearray(), 0
    for match in pattern.finditer(text):
        result += text[position : match.start()] + replacement
        position = match.end()
    return b"".join((result, memoryview(text)[position:])) if position else text


def _find_insertion_offset(raw: bytes) -> int:
    """Return the offset for our fields: after a byte-order mark, an mbox From line, and leading indented lines."""
    mbox_line = _MBOX_LINE_PATTERN.match(raw)
    offset = mbox_line.end() if mbox_line else 0
    indented = raw.startswith((b" ", b"\t"), offset) and _FIELD_END_PATTERN.search(raw, offset)
    return indented.end() if indented and _FIELD_START_PATTERN.match(raw, indented.end()) else offset
