"""Explains the verdict that delivery would give one message. Raises MailfilterError."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from mailfilter.classifier.explanation import Explanation
from mailfilter.classifier.signals.links import list_origins_by_domain
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.extraction import parse_incoming
from mailfilter.message.envelope import Envelope, parse_recorded_envelope
from mailfilter.policy.decision import Decision
from mailfilter.sources.discovery import get_origin, read_batches
from mailfilter.sources.local.content import convert_if_msg
from mailfilter.sources.reading import read_entry
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.rows import QuarantinedMessage


class ExplainedDecision(NamedTuple):
    """`explanation` itemizes the scorer's own score, which `decision` may have overridden."""

    decision: Decision
    explanation: Explanation
    verification_summary: str = ""
    origins_by_link_domain: Mapping[str, Sequence[str]] = {}


def explain_message(
    engine: Filter, raw: bytes, envelope: Envelope, *, is_quarantined: bool = False
) -> ExplainedDecision:
    envelope = engine.verify_for_explanation(raw, envelope, is_quarantined=is_quarantined)
    [result] = engine.classify([(raw, envelope)])
    explanation = result.explain(engine.get_model(), engine.settings)
    summary = envelope.verification.summary if envelope.verification else ""
    links = parse_incoming(raw, engine.settings).parse_content().links
    origins = list_origins_by_domain(links, engine.settings.local_domains)
    return ExplainedDecision(result.decide(engine.settings), explanation, summary, origins)


def explain_quarantined(
    engine: Filter, quarantined: QuarantinedMessage, raw: bytes, recipient: str = ""
) -> ExplainedDecision:
    """Explain `quarantined` with its original envelope, using the current model, allowlists and blocklists."""
    recipients = [recipient.encode(errors="replace")] if recipient else quarantined.recipients
    envelope = Envelope(quarantined.sender, tuple(recipients), can_divert=False)
    return explain_message(engine, raw, envelope, is_quarantined=True)


def explain_source(engine: Filter, source: str, recipient: str = "") -> ExplainedDecision:
    """Explain `source`: a path that contains one message, a quarantine ID, or - for standard input."""
    if re.fullmatch("[0-9a-f]{12}", id := source.strip().lower()) and not os.path.lexists(source):
        quarantined, raw = Quarantine(engine.settings).read(id)
        return explain_quarantined(engine, quarantined, raw, recipient)
    raw = (
        convert_if_msg("standard input", sys.stdin.buffer.read())
        if source == "-"
        else _read_single_message(engine, source)
    )
    return explain_message(engine, raw, parse_recorded_envelope(raw, recipient))


def _read_single_message(engine: Filter, path: str) -> bytes:
    groups = (group for batch in read_batches(path, engine.settings) for group in batch.fetch(batch.entries[:2]))
    entries = list(islice((entry for group in groups for entry in group), 2))
    if len(entries) != 1:
        raise MailfilterError(f"{get_origin(path)}: explain takes one message; `mailfilter classify` takes folders")
    return read_entry(entries[0])
