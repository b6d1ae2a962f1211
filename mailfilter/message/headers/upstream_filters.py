"""Parses what a filter added to a delivered copy: its verdict, and the report in which SpamAssassin wraps spam.

Never raises. A sender can forge all of this, so it is used for training and never for scoring.
"""

import re
from typing import NamedTuple

from mailfilter.message.headers.parameters import parse_content_type
from mailfilter.message.headers.parsing import Header, parse_header_and_body
from mailfilter.message.mime.transfer import decode_transfer_encoding

_MAX_REPORT_DEPTH = 3
_ORIGINAL_PART_MARKER = b"x-spam-type=original"
_VERDICT_FIELDS = (b"x-spam-flag", b"x-spam-status", b"x-spam", b"x-bogosity")
_NUMBER_PATTERN = rb"(-?\d{1,6}(?:\.\d{1,6})?)"
_SCORE_PATTERN = re.compile(rb"\b(?:score|hits)=" + _NUMBER_PATTERN)
_THRESHOLD_PATTERN = re.compile(rb"\brequired=" + _NUMBER_PATTERN)
_OWN_SYMBOL_PATTERN = re.compile(rb"\bmailfilter_(ham|unsure|spam)\b")
_OWN_FIELD_PATTERN = re.compile(rb"\s*+(ham|unsure|spam)\s*+(?:;\s*+reason=([\w-]++)|;|$)")


class RecordedVerdict(NamedTuple):
    """`verdict` is ham, unsure or spam. Unless `is_from_mailfilter`, `score` may be on another filter's scale."""

    verdict: str
    is_from_mailfilter: bool
    reason: str = ""
    score: float | None = None
    threshold: float | None = None


def parse_recorded_verdict(header: Header) -> RecordedVerdict | None:
    """Parse the verdict from X-Mailfilter, or else from the X-Spam fields, which are all that some servers copy."""
    status = header.get(b"x-spam-status")[:2000].strip().lower()
    score, threshold = _parse_number(_SCORE_PATTERN, status), _parse_number(_THRESHOLD_PATTERN, status)
    symbol = _OWN_SYMBOL_PATTERN.search(status)
    if field := _OWN_FIELD_PATTERN.match(header.get(b"x-mailfilter")[:200]):
        verdict, reason = field[1].decode(), (field[2] or b"").decode()
        # In shadow mode, X-Spam-Status is another filter's.
        has_own_scores = symbol or b"gtube" in status
        return RecordedVerdict(verdict, True, reason, *((score, threshold) if has_own_scores else (None, None)))
    if symbol:
        reason = "protected_name" if re.search(rb",protected_name\b", status) else ""
        reason = "rule" if b",mailfilter_rule," in status else reason
        return RecordedVerdict(symbol[1].decode(), True, reason, score, threshold)
    verdict = parse_upstream_verdict(header)
    return RecordedVerdict(verdict, False, "", score, threshold) if verdict else None


def parse_upstream_verdict(header: Header) -> str:
    """Return "spam" if any SpamAssassin, rspamd or bogofilter field reports spam, else "ham", or "" with no verdict."""
    values = [value[:100].strip().lower() for name in _VERDICT_FIELDS for value in header.get_all(name)]
    for verdict, prefixes in (("spam", (b"yes", b"true", b"spam")), ("ham", (b"no", b"false", b"ham", b"unsure"))):
        if any(value.startswith(prefixes) for value in values):
            return verdict
    return ""


def unwrap_spam_report(raw: bytes) -> bytes:
    """Return the original message if `raw` is a SpamAssassin report (report_safe 1 or 2), and otherwise `raw`."""
    for _ in range(_MAX_REPORT_DEPTH):
        # The report above the original is a few KB long.
        if raw.find(_ORIGINAL_PART_MARKER, 0, 100_000) < 0 or not (original := _extract_original(raw)):
            break
        raw = original
    return raw


def _extract_original(raw: bytes) -> bytes:
    """Return the second of a report's two parts if it is marked as the original, or b"".

    A report that a user forwards is nested more deeply, and is not unwrapped.
    """
    header, body = parse_header_and_body(raw)
    media_type, _, boundary, *_ = parse_content_type(header.get(b"content-type")[:1000])
    if media_type != b"multipart/mixed" or not boundary:
        return b""
    sections = (b"\n" + body).split(b"\n--" + boundary, 3)
    if len(sections) < 3 or (len(sections) == 4 and not sections[3].startswith(b"--")):
        return b""
    header, body = parse_header_and_body(sections[2].lstrip())
    if _ORIGINAL_PART_MARKER not in header.get(b"content-type"):
        return b""
    return decode_transfer_encoding(body, header.get(b"content-transfer-encoding").strip().lower())


def _parse_number(pattern: re.Pattern[bytes], status: bytes) -> float | None:
    match = pattern.search(status)
    return float(match[1]) if match else None
