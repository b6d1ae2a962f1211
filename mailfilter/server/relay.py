"""Applies the decision to a message from the SMTP or LMTP proxy, and yields the replies for the client.

Recipients with different decisions get separate copies, each in its own transaction. A recipient gets 250 only if their
copy was accepted. LMTP has a reply per recipient, so a failure defers only the recipients of that copy. SMTP has one
reply, so a failure defers all: the retry may then duplicate a copy, and the inbox copy is therefore sent last.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from mailfilter.concurrency.offload import run_offloaded
from mailfilter.delivery.next_hop import HopTransaction, build_rcpt_command, run_transaction
from mailfilter.delivery.replies import COPY_FAILED, LOCAL_ERROR, NEXT_HOP_FAILED, Reply
from mailfilter.delivery.smtp_client import NextHopError
from mailfilter.message.headers.tagging import add_tag
from mailfilter.server.copies import Copy, plan_copies_per_decision, plan_copies_per_destination
from mailfilter.server.service import MessageJob, Service


class TransactionCommands(NamedTuple):
    """The client's commands for one transaction, unmodified. `rcpt` has one command per envelope recipient.

    `received_field` is prepended to a relayed message that lacks the mail server's own.
    """

    xforward: Sequence[bytes]
    mail: bytes
    rcpt: Sequence[bytes]
    received_field: bytes = b""

    def select_recipients(self, indices: Sequence[int]) -> TransactionCommands:
        return self._replace(rcpt=[self.rcpt[index] for index in indices])


async def relay_message(
    service: Service, job: MessageJob, transaction: HopTransaction, commands: TransactionCommands
) -> AsyncIterator[Reply]:
    """Classify and relay `job`. `transaction` is open at the next hop, which has accepted all the recipients."""
    try:
        decision = await service.classify_message(job)
        refusal = await service.check_submission(job)
    except Exception as error:
        service.record_job_exception(job, error)
        refusal = LOCAL_ERROR
    if refusal:
        service.report_outcome(job, replies := [refusal] * len(commands.rcpt))
    else:
        if job.protocol == "lmtp" and decision.each:
            transaction.close()
            async for reply in _relay_independent_copies(
                service, job, plan_copies_per_decision(decision.each), commands
            ):
                yield reply
            return
        if copies := plan_copies_per_destination(decision.each):
            transaction.close()
            replies = [await relay_all_copies(service, job, copies, commands)]
        else:
            replies = await _relay_copy(service, job, commands, transaction)
    transaction.close()
    for reply in replies if job.protocol == "lmtp" else replies[:1]:
        yield reply


async def relay_all_copies(
    service: Service, original_job: MessageJob, copies: Sequence[Copy], commands: TransactionCommands
) -> Reply:
    """Relay `copies` in order, within one `relay_timeout`, and return one reply for all. Never raises.

    The reply is 2xx only if every copy was accepted, 5xx only if every copy was refused, and otherwise 4xx.
    """
    deadline = service.loop.time() + service.settings.relay_timeout
    all_replies: list[Reply] = []
    deferral = None
    for copy in copies:
        job = original_job.create_copy(*copy)
        if deferral:  # the client will resend the message, which would duplicate this copy
            service.report_outcome(job, [deferral])
            continue
        replies = await _relay_copy(service, job, commands.select_recipients(copy.indices), None, deadline)
        deferral = next((reply for reply in replies if reply.code // 100 == 4), None)
        all_replies += replies
    return deferral or (all_replies[-1] if len({reply.ok for reply in all_replies}) == 1 else COPY_FAILED)


async def _relay_independent_copies(
    service: Service, original_job: MessageJob, copies: Sequence[Copy], commands: TransactionCommands
) -> AsyncIterator[Reply]:
    """Relay `copies`, and yield the replies in recipient order.

    Each reply is yielded as soon as all earlier ones are known, to minimize duplicates if the worker is killed.
    """
    replies_by_index: dict[int, Reply] = {}
    next_index, next_hop_failed = 0, False
    for decision, indices in copies:
        job = original_job.create_copy(decision, indices)
        if next_hop_failed and decision.action in ("tag", "redirect"):
            # A timeout per copy could exceed the client's own timeout, and the client would then resend every copy.
            service.report_outcome(job, replies := [NEXT_HOP_FAILED] * len(indices))
        else:
            replies = await _relay_copy(service, job, commands.select_recipients(indices), None)
            next_hop_failed |= job.next_hop_failed
        replies_by_index.update(zip(indices, replies, strict=True))
        while next_index in replies_by_index:
            yield replies_by_index[next_index]
            next_index += 1


async def _relay_copy(
    service: Service,
    job: MessageJob,
    commands: TransactionCommands,
    open_transaction: HopTransaction | None,
    deadline: float | None = None,
) -> list[Reply]:
    """Apply `job.decision`, log the outcome, and return a reply per recipient. Never raises.

    `deadline`, in the event loop's time, is given if the client gets one reply for all copies.
    """
    try:
        if action_reply := await service.apply_action(job):
            replies = [action_reply] * len(commands.rcpt)
        else:
            replies = await _send_to_next_hop(service, job, commands, open_transaction, deadline)
    except Exception as error:
        service.record_job_exception(job, error)
        replies = [LOCAL_ERROR] * len(commands.rcpt)
    service.report_outcome(job, replies)
    return replies


async def _send_to_next_hop(
    service: Service,
    job: MessageJob,
    commands: TransactionCommands,
    open_transaction: HopTransaction | None,
    deadline: float | None,
) -> list[Reply]:
    assert job.decision
    settings, tag, recipient_count = service.settings, job.decision.tag, len(commands.rcpt)
    message = await run_offloaded(lambda raw: add_tag(commands.received_field + raw, tag), job.raw)
    is_redirect = job.decision.action == "redirect"
    if open_transaction and not is_redirect:
        replies, error_message = await open_transaction.send_data(message), open_transaction.error_message
    else:
        if open_transaction:
            open_transaction.close()
        transaction = service.next_hop.create_transaction()
        rcpt = [build_rcpt_command(settings.redirect_to.encode())] if is_redirect else commands.rcpt
        # An overall timeout needs a single reply, since it loses the replies so far.
        if is_redirect and deadline is None:
            deadline = service.loop.time() + settings.relay_timeout
        try:
            async with asyncio.timeout_at(deadline):
                replies = await run_transaction(
                    transaction, commands.mail, rcpt, message, commands.xforward, require_all=deadline is not None
                )
            error_message = transaction.error_message
        except (NextHopError, TimeoutError) as error:
            replies, error_message = [NEXT_HOP_FAILED] * recipient_count, str(error) or "timed out"
    if error_message:
        job.next_hop_failed = True
    elif is_redirect and not replies[0].ok:
        replies, error_message = [NEXT_HOP_FAILED], f"refused the mail for redirect_to: {replies[0]}"
    if error_message:
        service.record_job_fault(job, "next_hop", f"next hop {settings.relay}: {error_message}")
    return replies[:1] * recipient_count if is_redirect else replies
