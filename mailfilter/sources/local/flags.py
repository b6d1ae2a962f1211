"""Parses the message flags and Gmail labels that mail clients store in an mbox's headers. Never raises."""

import re

from mailfilter.message.headers.parsing import decode_field
from mailfilter.sources.entry import Entry
from mailfilter.sources.gmail_labels import LABELS_BY_MEANING
from mailfilter.sources.local.mbox import MboxMessage

# From Thunderbird's nsMsgMessageFlags.idl.
_MOZILLA_READ = 0x1
_MOZILLA_REPLIED = 0x2
_MOZILLA_MARKED = 0x4
_MOZILLA_EXPUNGED = 0x8
_MOZILLA_FORWARDED = 0x1000
_MOZILLA_IMAP_DELETED = 0x200000

_LABEL_PATTERN = re.compile(r'\s*(?:"((?:[^"]|"")*)"|([^,]+))')


def is_deleted(message: MboxMessage) -> bool:
    """Return whether `message` is marked for the next compaction, or is an IMAP server's internal-data placeholder."""
    fields = message.metadata_fields
    if b"x-mozilla-status" in fields:
        return bool(_parse_mozilla_flags(fields) & (_MOZILLA_EXPUNGED | _MOZILLA_IMAP_DELETED))
    if b"x-imap" in fields and b"FOLDER INTERNAL DATA" in message.raw[: message.header_end]:
        return True
    flags = fields.get(b"x-status", b"")
    return b"D" in flags and not flags.strip(b"ADFT ")


def has_read_flag(message: MboxMessage) -> bool:
    return not message.metadata_fields.keys().isdisjoint((b"status", b"x-mozilla-status", b"x-gmail-labels"))


def apply_flags(entry: Entry, message: MboxMessage) -> Entry:
    fields = message.metadata_fields
    if not fields:
        return entry
    if b"x-mozilla-status" in fields:
        bits = _parse_mozilla_flags(fields)
        return entry._replace(
            unread=not bits & _MOZILLA_READ,
            answered=bool(bits & _MOZILLA_REPLIED),
            forwarded=bool(bits & _MOZILLA_FORWARDED),
            flagged=bool(bits & _MOZILLA_MARKED),
        )
    if b"x-gmail-labels" in fields:
        labels = {label.lower() for label in parse_gmail_labels(message)}
        return entry._replace(
            unread=bool(labels & LABELS_BY_MEANING["unread"]), flagged=bool(labels & LABELS_BY_MEANING["starred"])
        )
    letters = fields.get(b"x-status", b"")
    if letters.strip(b"ADFT "):  # an unrelated field with the same name
        letters = b""
    return entry._replace(
        unread=b"R" not in fields.get(b"status", b""),
        answered=b"A" in letters,
        forwarded=b"$forwarded" in fields.get(b"x-keywords", b"").lower(),
        flagged=b"F" in letters,
    )


def parse_gmail_labels(message: MboxMessage) -> list[str]:
    text = decode_field(message.metadata_fields.get(b"x-gmail-labels", b""))
    return [label for quoted, bare in _LABEL_PATTERN.findall(text) if (label := (quoted or bare).strip())]


def _parse_mozilla_flags(fields: dict[bytes, bytes]) -> int:
    try:
        return int(fields[b"x-mozilla-status"][:4], 16) | int(fields.get(b"x-mozilla-status2", b"0")[:8], 16)
    except ValueError:
        return 0
