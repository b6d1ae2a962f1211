"""Records processed mail: history entries, and the correspondents of outgoing messages.

Both are written in the background, so neither can delay or fail a message. Never raises.
"""

from collections.abc import Callable, Sequence
from functools import partial

from mailfilter.concurrency.offload import MIN_OFFLOAD_SIZE
from mailfilter.delivery.records import build_history_entry
from mailfilter.delivery.replies import Reply
from mailfilter.engine import Filter
from mailfilter.feedback.correspondents import SentMessage, parse_sent_message
from mailfilter.message.envelope import Envelope
from mailfilter.policy.decision import Decision
from mailfilter.server.background import BackgroundWriter
from mailfilter.server.telemetry import log
from mailfilter.store.history import History, HistoryEntry

DATABASE_TIMEOUT = 2.0
# Estimated memory of an entry excluding its addresses and reply, which is mostly a long Subject and display name.
_ENTRY_BYTES = 2000
_ADDRESS_BYTES = 50


class MessageRecorder:
    """`report_fault(kind, text)` is called to count and log each dropped record."""

    def __init__(self, engine: Filter, report_fault: Callable[[str, str], None]) -> None:
        self._settings = engine.settings
        self._report_dropped_record = partial(report_fault, "history")
        self._history_writer = BackgroundWriter[HistoryEntry]("history", History(engine.settings, DATABASE_TIMEOUT).add)
        self._correspondent_writer = BackgroundWriter[SentMessage]("correspondents", engine.record_sent)

    def add(
        self, raw: bytes, envelope: Envelope, decision: Decision, replies: Sequence[Reply], quarantine_id: str
    ) -> None:
        """Record a message. `replies` has one reply per recipient, one for all, or none if the client delivers it."""
        raw_prefix = raw[:MIN_OFFLOAD_SIZE]
        try:
            for reply, recipients in _group_recipients_by_reply(envelope.recipients, replies).items():
                group_envelope = envelope._replace(recipients=tuple(recipients))
                self._add_history_entry(raw_prefix, group_envelope, decision, reply, quarantine_id)
                if decision.authenticated and decision.action == "tag" and (reply is None or reply.ok):
                    self._record_sent_message(raw_prefix, group_envelope)
        except Exception as error:
            self._report_dropped_record(log.describe_exception(error))

    def close(self) -> None:
        self._correspondent_writer.close(2 * DATABASE_TIMEOUT)
        self._history_writer.close(2 * DATABASE_TIMEOUT)

    def _record_sent_message(self, raw_prefix: bytes, envelope: Envelope) -> None:
        # Mail with the null sender is automated, so its recipients are not correspondents.
        sent = parse_sent_message(raw_prefix, envelope.recipients) if envelope.sender else None
        if sent and not self._correspondent_writer.add(
            sent, _estimate_entry_size(envelope) + sum(len(name) for name, _ in sent.recipients)
        ):
            self._report_dropped_record("the write queue is full, so a message's correspondents were not recorded")

    def _add_history_entry(
        self, raw_prefix: bytes, envelope: Envelope, decision: Decision, reply: Reply | None, quarantine_id: str
    ) -> None:
        if not self._settings.history_days:
            return
        action = get_outcome(decision.action, [reply] if reply else [])
        reply_text = str(reply or "")[: log.MAX_VALUE_LENGTH]
        entry = build_history_entry(
            raw_prefix, envelope, decision, self._settings, action=action, reply=reply_text, quarantine_id=quarantine_id
        )
        if not self._history_writer.add(entry, _estimate_entry_size(envelope) + len(reply_text)):
            self._report_dropped_record("the write queue is full, so a message was not recorded in the history")


def get_outcome(action: str, replies: Sequence[Reply]) -> str:
    """Return `action`, or `deferred` or `refused` if delivery failed for every recipient."""
    if replies and action != "reject" and not any(reply.ok for reply in replies):
        return "deferred" if replies[0].code < 500 else "refused"
    return action


def _group_recipients_by_reply(
    recipients: Sequence[bytes], replies: Sequence[Reply]
) -> dict[Reply | None, list[bytes]]:
    """Group `recipients` by reply code, since an LMTP server's reply text differs per recipient.

    The key of a group is the first reply with that code.
    """
    if len(replies) < 2:
        return {replies[0] if replies else None: list(recipients)}
    first_reply_by_code: dict[int, Reply] = {}
    groups: dict[Reply | None, list[bytes]] = {}
    for recipient, reply in zip(recipients, replies, strict=True):
        groups.setdefault(first_reply_by_code.setdefault(reply.code, reply), []).append(recipient)
    return groups


def _estimate_entry_size(envelope: Envelope) -> int:
    return _ENTRY_BYTES + sum(len(address) + _ADDRESS_BYTES for address in (envelope.sender, *envelope.recipients))
