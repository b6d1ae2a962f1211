"""Prepares a single message for display, with an explanation of its verdict. Raises MailfilterError."""

from collections.abc import Iterable
from typing import NamedTuple

from mailfilter.app.explain import ExplainedDecision, explain_message, explain_quarantined
from mailfilter.app.quarantine import read_quarantined
from mailfilter.classifier.signals.table import SIGNALS_BY_NAME, Signal
from mailfilter.engine import Filter
from mailfilter.message.display import MessageView, build_message_view
from mailfilter.message.envelope import parse_recorded_envelope
from mailfilter.store.quarantine.rows import QuarantinedMessage


class InspectedMessage(NamedTuple):
    """`explained_decision` is only for the admin, since its word statistics reveal other users' mail."""

    view: MessageView
    explained_decision: ExplainedDecision | None
    quarantined: QuarantinedMessage | None = None
    is_dangerous: bool = False


def inspect_quarantined(engine: Filter, id: str, user: str | None) -> InspectedMessage:
    quarantined, raw, is_dangerous = read_quarantined(engine.settings, id, user=user)
    if user is None:
        return InspectedMessage(
            build_message_view(raw), explain_quarantined(engine, quarantined, raw), quarantined, is_dangerous
        )
    # The header names the other recipients, and a list's envelope sender may encode one.
    return InspectedMessage(
        build_message_view(raw)._replace(to="", fields=[]), None, quarantined._replace(sender=b""), is_dangerous
    )


def inspect_message(engine: Filter, raw: bytes, recipient: str = "") -> InspectedMessage:
    return InspectedMessage(
        build_message_view(raw), explain_message(engine, raw, parse_recorded_envelope(raw, recipient))
    )


def get_known_signals(names: Iterable[str]) -> list[Signal]:
    """Return the signals in `names`, highest points first. Ignore unknown names, which come from other releases."""
    return sorted(
        (SIGNALS_BY_NAME[name] for name in names if name in SIGNALS_BY_NAME), key=lambda signal: -signal.points
    )
