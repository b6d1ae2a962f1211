"""Builds the records of a filtered message: its history entry and its quarantined copy."""

import re
import time
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.message.headers import trace
from mailfilter.message.headers.parsing import Header, decode_field, split_header
from mailfilter.store.history import HistoryEntry
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.rule_hits import pack_signals
from mailfilter.store.search import MAX_TEXT_LENGTH

if TYPE_CHECKING:
    from mailfilter.message.envelope import Envelope
    from mailfilter.policy.decision import Decision

# Enough bytes of a field to yield MAX_TEXT_LENGTH characters in any encoding.
_MAX_FIELD_BYTES = 8 * MAX_TEXT_LENGTH
_CHARSET_PATTERN = re.compile(rb"charset=\"?([\w-]{1,40})", re.I)


class HeaderSummary(NamedTuple):
    """The header fields that a message list displays."""

    from_address: str
    from_name: str
    subject: str


def summarize_header(raw: bytes) -> HeaderSummary:
    header = Header(split_header(raw)[0].replace(b"\r", b""))
    from_field, subject = header.get(b"from")[:_MAX_FIELD_BYTES], header.get(b"subject")[:_MAX_FIELD_BYTES]
    charset_match = (
        None if from_field.isascii() and subject.isascii() else _CHARSET_PATTERN.search(header.get(b"content-type"))
    )
    charset = charset_match[1].lower() if charset_match else b""
    from_address, name = next(iter(trace.parse_addresses(from_field)), ""), decode_field(from_field, charset)
    name = name.replace(f"<{from_address}>" if "<" in name else from_address, "").strip(' "()')
    return HeaderSummary(from_address, name[:MAX_TEXT_LENGTH], decode_field(subject, charset)[:MAX_TEXT_LENGTH])


def build_history_entry(
    raw: bytes,
    envelope: Envelope,
    decision: Decision,
    settings: Settings,
    *,
    action: str = "",
    reply: str = "",
    quarantine_id: str = "",
) -> HistoryEntry:
    """Build an entry that keeps no reference to `raw`. `action`, such as `deferred`, overrides `decision.action`."""
    tag = decision.tag
    return HistoryEntry(
        time.time(),
        envelope.sender,
        envelope.recipients,
        *summarize_header(raw),
        tag.get_rounded_scores()[0],
        tag.verdict,
        tag.reason,
        pack_signals(tag.signals, tag.rules),
        action or decision.action,
        reply,
        quarantine_id,
        decision.outgoing,
        # An upstream filter that added no verdict accepted the message.
        (decision.upstream_verdict or "ham") if settings.shadow else "",
    )


def add_to_quarantine(quarantine: Quarantine, raw: bytes, envelope: Envelope, decision: Decision) -> str:
    """Store `raw` durably and return its id. Raises QuarantineFullError if `quarantine_limit` is exceeded."""
    tag = decision.tag
    summary = summarize_header(raw)
    return quarantine.add(
        raw,
        envelope.sender,
        envelope.recipients,
        score=tag.score,
        reason=tag.reason,
        signals=pack_signals(tag.signals, tag.rules),
        subject=summary.subject,
        from_address=summary.from_address,
        from_name=summary.from_name,
    )
