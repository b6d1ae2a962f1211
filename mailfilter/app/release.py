"""Releases quarantined messages to their original recipients, once each, even if several hosts try concurrently.

A recipient's copy is removed only after the next hop accepts it. The next hop may route the message through the filter
again, so a release override is stored just before delivery, and canceled for each recipient who did not receive it.
Nothing here waits for a training run. Errors are returned, one for each id.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from mailfilter.app.quarantine import (
    RELEASE_ORIGIN,
    ActionResult,
    get_recipient_filter,
    is_dangerous,
    sanitize_recipient_errors,
)
from mailfilter.delivery.next_hop import deliver_message
from mailfilter.delivery.replies import Reply
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.store.history import History, HistoryEntry
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.rows import AlreadyClaimedError, QuarantinedMessage

# Seconds to wait for a concurrent release of the same message, which may be for another recipient.
_CLAIM_TIMEOUT = 10
# Seconds to retry recording a delivery, since an unrecorded delivery may be repeated.
_FINISH_CLAIM_TIMEOUT = 60
# A delivery takes at most this many times `relay_timeout`.
_DELIVERY_STEP_COUNT = 4
# Daemons on other hosts poll for release overrides twice a second. Each batch of claims shares one such delay.
_REPLICATION_DELAY_SECONDS = 1.5
_MAX_BATCH_COUNT = 50
_MAX_BATCH_BYTES = 16 << 20
_MAX_BATCH_SECONDS = 30


class AdminOnlyError(MailfilterError):
    """The message has a dangerous attachment, so a recipient cannot release it."""


@dataclass
class _Claim:
    quarantined: QuarantinedMessage
    raw: bytes
    recipients: list[bytes]
    outgoing_raw: bytes = b""
    accepted_recipients: list[bytes] = field(default_factory=list)
    is_open: bool = True


def release_messages(
    engine: Filter,
    ids: Iterable[str],
    recipients: Sequence[bytes] = (),
    *,
    user: str | None = None,
    recipient_terms: Sequence[str] = (),
    learn: bool = True,
    on_result: Callable[[ActionResult], None] | None = None,
) -> list[ActionResult]:
    """Deliver the copies of `user` if given, else those of `recipients`, else all. With `learn`, train on each as ham.

    Given `recipient_terms`, only the copies whose recipient matches one of those search terms are delivered.
    The labelers are the recipients, or the admin if a message with several recipients is released to all at once.
    `on_result` is called with each result as soon as it is known.
    """
    pending_ids = deque(dict.fromkeys(ids))
    results = dict.fromkeys(pending_ids, ActionResult(""))

    def report_result(result: ActionResult) -> None:
        results[result.id] = result
        if on_result:
            on_result(result)

    with Quarantine(engine.settings).begin_batch() as quarantine:
        releaser = _Releaser(engine, quarantine, get_recipient_filter(user) or recipients, recipient_terms, user, learn)
        while pending_ids:
            releaser.release_batch(pending_ids, report_result)
    return list(results.values())


@dataclass
class _Releaser:
    engine: Filter
    quarantine: Quarantine
    addresses: Sequence[bytes]
    recipient_terms: Sequence[str]
    user: str | None
    should_learn: bool

    def release_batch(self, pending_ids: deque[str], report_result: Callable[[ActionResult], None]) -> None:
        """Release one batch. Return unprocessed ids to `pending_ids` at the deadline, before their claims expire."""
        is_shared_database = bool(self.engine.settings.database)
        deadline = time.monotonic() + _MAX_BATCH_SECONDS
        claims: deque[_Claim] = deque()
        with ExitStack() as cleanup:
            while pending_ids and len(claims) < (_MAX_BATCH_COUNT if is_shared_database else 1):
                id = pending_ids.popleft()
                try:
                    claims.append(self._claim_message(id, cleanup))
                except MailfilterError as error:
                    report_result(ActionResult(id, error=error))
                if time.monotonic() > deadline or sum(len(claim.raw) for claim in claims) > _MAX_BATCH_BYTES:
                    break
            if claims and is_shared_database:
                time.sleep(_REPLICATION_DELAY_SECONDS)
            while claims:
                report_result(self._deliver(claims.popleft()))
                if time.monotonic() > deadline:
                    break
        pending_ids.extendleft(claim.quarantined.id for claim in reversed(claims))

    def _claim_message(self, id: str, cleanup: ExitStack) -> _Claim:
        """Claim `id`, then store the override, so that the loser of a race never cancels the winner's override."""
        settings = self.engine.settings
        lease = _DELIVERY_STEP_COUNT * settings.relay_timeout + 2 * _FINISH_CLAIM_TIMEOUT
        with sanitize_recipient_errors(id, self.user):
            quarantined, raw = _retry_until_timeout(
                lambda: self.quarantine.claim(id, lease, self.addresses, self.recipient_terms),
                AlreadyClaimedError,
                _CLAIM_TIMEOUT,
            )
        claim = _Claim(quarantined, raw, quarantined.select_recipients(self.addresses, self.recipient_terms))
        cleanup.callback(self._close_claim, claim)
        try:
            if self.user is not None and is_dangerous(raw, settings):
                raise AdminOnlyError(f"{id} has a dangerous attachment, so only the admin can release it")
            claim.outgoing_raw = self.engine.begin_release(raw, claim.recipients)
        except MailfilterError:
            self._close_claim(claim)
            raise
        return claim

    def _deliver(self, claim: _Claim) -> ActionResult:
        settings, quarantined = self.engine.settings, claim.quarantined
        replies_in_order = deliver_message(
            settings.relay, quarantined.sender, claim.recipients, claim.outgoing_raw, settings.relay_timeout
        )
        replies = list(zip(claim.recipients, replies_in_order, strict=True))
        claim.accepted_recipients = [recipient for recipient, reply in replies if reply.ok]
        if claim.accepted_recipients:  # before the claim ends, so that a repeated request finds the release
            self._record_history(claim, next(reply for reply in replies_in_order if reply.ok))
        error, warning = self._close_claim(claim)
        if rejections := [(recipient, reply) for recipient, reply in replies if not reply.ok]:
            error_type = TemporaryError if all(reply.code < 500 for _, reply in rejections) else MailfilterError
            causes = "; ".join(f"{_format_addresses([recipient])} ({reply})" for recipient, reply in rejections)
            error = error or error_type(
                f"{quarantined.id} stays in the quarantine, as {settings.relay} did not accept it for {causes}"
            )
        if claim.accepted_recipients:
            warning = self._learn_as_ham(claim) or warning
        return ActionResult(
            quarantined.id, claim.accepted_recipients, error, warning, [reply for _, reply in rejections]
        )

    def _close_claim(self, claim: _Claim) -> tuple[MailfilterError | None, str]:
        """Cancel the unused release overrides and finish `claim`. Return `(error, warning)`."""
        id, warning = claim.quarantined.id, ""
        if not claim.is_open:
            return None, warning
        try:
            if undelivered := [
                recipient for recipient in claim.recipients if recipient not in claim.accepted_recipients
            ]:
                self.engine.cancel_release(claim.raw, undelivered)
        except MailfilterError as error:
            warning = f"the filter may still pass copies of {id}: {error}"
        failure = None
        try:
            timeout = _FINISH_CLAIM_TIMEOUT if claim.accepted_recipients else 0
            _retry_until_timeout(
                lambda: self.quarantine.finish_claim(claim.quarantined, claim.accepted_recipients),
                TemporaryError,
                timeout,
            )
        except MailfilterError as error:
            if claim.accepted_recipients:  # otherwise the claim expires by itself
                addresses = _format_addresses(claim.accepted_recipients)
                failure = MailfilterError(
                    f"{id} was delivered to {addresses}, but is still listed, so delete it: {error}"
                )
        claim.is_open = False
        return failure, warning

    def _learn_as_ham(self, claim: _Claim) -> str:
        """Submit the message as ham. Return a warning if that fails, or else ""."""
        is_admin_label = not self.addresses and len(claim.recipients) == len(claim.quarantined.recipients) > 1
        try:
            for labeler in ([b""] if is_admin_label else claim.accepted_recipients) if self.should_learn else ():
                self.engine.submit(claim.raw, spam=False, origin=RELEASE_ORIGIN, person=_format_addresses([labeler]))
        except MailfilterError as error:
            return f"{claim.quarantined.id} was not learned as ham: {error}"
        return ""

    def _record_history(self, claim: _Claim, reply: Reply) -> None:
        quarantined = claim.quarantined
        summary_fields = (
            quarantined.from_address,
            quarantined.from_name,
            quarantined.subject,
            round(quarantined.score, 1),
            "ham",
            "released",
            quarantined.signals,
        )
        entry = HistoryEntry(
            time.time(),
            quarantined.sender,
            claim.accepted_recipients,
            *summary_fields,
            "release",
            str(reply),
            quarantined.id,
        )
        with suppress(MailfilterError):  # the history is optional
            History(self.engine.settings, timeout=1).add([entry])


def _format_addresses(addresses: Iterable[bytes]) -> str:
    return b", ".join(addresses).decode(errors="backslashreplace")


def _retry_until_timeout[T](operation: Callable[[], T], retryable_error: type[Exception], timeout: float) -> T:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(retryable_error):
            return operation()
        time.sleep(0.2)
    return operation()
