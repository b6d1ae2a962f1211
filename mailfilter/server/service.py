"""A worker's protocol-independent operations: admit connections, classify, quarantine, train, and report outcomes.

Scoring makes no database query. Quarantining and training have separate threads, so an unresponsive database blocks
only the requests that need it.
"""

import asyncio
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from ipaddress import ip_address
from typing import Protocol

from mailfilter.concurrency.offload import MIN_OFFLOAD_SIZE
from mailfilter.config.settings import Settings
from mailfilter.delivery.next_hop import NextHop
from mailfilter.delivery.records import add_to_quarantine
from mailfilter.delivery.replies import (
    CLIENT_NOT_ALLOWED,
    LOGIN_BLOCKED,
    LOGIN_BLOCKED_AFTER_QUEUE,
    MESSAGE_TOO_BIG,
    OUTBOUND_LIMIT_EXCEEDED,
    REJECTED,
    STORAGE_FAILED,
    TOO_MANY_CONNECTIONS,
    Reply,
)
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError, OverloadedError, TemporaryError
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers import trace
from mailfilter.message.headers.tagging import find_header_end
from mailfilter.policy.decision import Decision
from mailfilter.policy.logins import find_login, is_login_blocked
from mailfilter.server.crashes import CrashMarkers
from mailfilter.server.outbound import OutboundLimiter, Reservation
from mailfilter.server.records import MessageRecorder, get_outcome
from mailfilter.server.scoring import ScoringScheduler
from mailfilter.server.telemetry import log
from mailfilter.server.telemetry.counters import Counters
from mailfilter.server.training_queue import TrainingQueue, TrainingRequest
from mailfilter.store.quarantine.queries import Quarantine, QuarantineFullError

_MESSAGE_ID_PATTERN = re.compile(rb"\nmessage-id[ \t]*+:\s*+([^\r\n]{0,300})", re.I)


class Connection(Protocol):
    def check_timeouts(self, now: float) -> None: ...


class MessageJob:
    """The state of one message in a worker. `protocol` is how it arrived, and `cause` describes errors for the log."""

    __slots__ = (
        "cause",
        "decision",
        "envelope",
        "login",
        "next_hop_failed",
        "protocol",
        "quarantine_id",
        "raw",
        "reservation",
        "started_at",
    )

    def __init__(self, protocol: str, raw: bytes, envelope: Envelope) -> None:
        self.protocol = protocol
        self.raw = raw
        self.envelope = envelope
        self.started_at = time.monotonic()
        self.decision: Decision | None = None
        self.cause = ""
        self.next_hop_failed = False
        self.quarantine_id = ""
        self.login = ""
        self.reservation: Reservation | None = None

    def create_copy(self, decision: Decision, indices: Sequence[int]) -> MessageJob:
        """Return the job that applies `decision` to the envelope recipients at `indices`."""
        recipients = tuple(self.envelope.recipients[index] for index in indices)
        job = MessageJob(self.protocol, self.raw, self.envelope._replace(recipients=recipients))
        job.started_at, job.cause, job.decision = self.started_at, self.cause, decision
        job.login, job.reservation = self.login, self.reservation
        return job


class Service:
    def __init__(self, engine: Filter, counters: Counters, crash_markers: CrashMarkers) -> None:
        self.engine = engine
        self.settings = engine.settings
        self.counters = counters
        self.next_hop = NextHop(self.settings.relay, self.settings.relay_timeout, log.write_line)
        self.connections: set[Connection] = set()
        self.is_stopping = False
        self.loop = asyncio.get_running_loop()
        self.recorder = MessageRecorder(engine, self.report_fault)
        self.scheduler = ScoringScheduler(crash_markers, self.report_fault)
        self._quarantine = Quarantine(self.settings)
        self._quarantine_executor = ThreadPoolExecutor(4)
        self._training_queue = TrainingQueue(engine, self.scheduler)
        self._outbound_limiter = OutboundLimiter(self.settings.home, partial(self.report_fault, "internal"))
        self._next_log_times: dict[str, float] = {}

    def accept_connection(self, connection: Connection, peer: str) -> Reply | None:
        """Register `connection` and return None, or return the reply that refuses it. `peer` is "" on a Unix socket."""
        if peer and not is_allowed_peer(peer, self.settings):
            self.report_fault("limit", f"refused a connection from {peer}, which is not in networks")
            return CLIENT_NOT_ALLOWED
        if self.counters.get_total("connections") >= self.settings.max_connections:
            self.report_fault("limit", f"refused a connection: max_connections is {self.settings.max_connections}")
            return TOO_MANY_CONNECTIONS
        self.connections.add(connection)
        self.counters.add("connections")
        return None

    def remove_connection(self, connection: Connection) -> None:
        if connection in self.connections:
            self.connections.remove(connection)
            self.counters.add("connections", amount=-1)

    def report_fault(self, kind: str, text: str) -> None:
        """Count a fault that is not tied to a message, and log `text`, at most once per second for each `kind`."""
        self.counters.add("faults", kind)
        if self._next_log_times.get(kind, 0) < time.monotonic():
            self._next_log_times[kind] = time.monotonic() + 1
            log.write_line(text)

    async def classify_message(self, job: MessageJob, engine: Filter | None = None) -> Decision:
        """Set and return `job.decision`. `engine` replaces the default one for a client with its own settings."""
        # Milter connections are mostly idle, so waiting to batch their messages would only add latency.
        client_count = 1 if engine or job.protocol == "milter" else len(self.connections)
        if (engine or self.engine).settings.dns_resolver:
            job.envelope = await self.scheduler.verify(engine or self.engine, job.raw, job.envelope)
        job.decision = decision = await self.scheduler.decide(
            engine or self.engine, job.raw, job.envelope, client_count
        )
        if decision.tag.reason == "error":
            self.record_job_fault(job, "scoring", dict(decision.tag.notes).get("cause", ""))
        return decision

    async def check_submission(self, job: MessageJob) -> Reply | None:
        """Return the refusal if the login of the classified `job` is blocked or over its limit, and otherwise None."""
        assert job.decision
        settings = self.settings
        job.login = find_login(job.raw, job.envelope, settings)
        if not job.login or settings.shadow:
            return None
        if is_login_blocked(job.login, settings):
            # After the queue, a 5xx reply would send a bounce to a sender address that may be forged.
            can_reject = job.protocol == "milter" or settings.before_queue
            job.decision = job.decision._replace(action="reject" if can_reject else "tag")
            self.record_job_fault(job, "limit", "the login is in block_senders")
            return LOGIN_BLOCKED if can_reject else LOGIN_BLOCKED_AFTER_QUEUE
        rule_limit = job.decision.outbound_limit
        if limit := settings.outbound_limit if rule_limit is None else rule_limit:
            job.reservation = await self._outbound_limiter.reserve(job.login, len(job.envelope.recipients), limit)
            if not job.reservation:
                job.decision = job.decision._replace(action="tag")
                self.record_job_fault(job, "limit", f"the login would exceed its outbound_limit of {limit}")
                return OUTBOUND_LIMIT_EXCEEDED
        return None

    async def apply_action(self, job: MessageJob) -> Reply | None:
        """Reject or quarantine the message and return the client's reply, or return None if it is to be delivered."""
        assert job.decision
        if job.decision.action != "quarantine":
            return REJECTED if job.decision.action == "reject" else None
        try:
            async with asyncio.timeout(self.settings.relay_timeout):
                job.quarantine_id = await self.loop.run_in_executor(
                    self._quarantine_executor, add_to_quarantine, self._quarantine, job.raw, job.envelope, job.decision
                )
        except QuarantineFullError as error:
            self.record_job_fault(job, "quarantine_full", str(error))
            job.decision = job.decision._replace(action="tag")
            return None
        except (MailfilterError, OSError) as error:
            self.record_job_fault(job, "quarantine", str(error) or "the quarantine exceeded relay_timeout")
            return STORAGE_FAILED
        return Reply(b"250 2.0.0 Ok: held as " + job.quarantine_id.encode())

    async def train_message(self, raw: bytes, action: str, labeler: str, origin: str) -> str:
        """Apply `action` (`ham`, `spam` or `forget`) and return the outcome, which is `known` if nothing changed.

        Raises MailfilterError.
        """
        log_fields: dict[str, str | bytes] = {"way": "spamd", "message_id": _extract_message_id(raw), "taught": action}
        log_fields["teacher"] = labeler
        try:
            async with asyncio.timeout(self.settings.relay_timeout):
                if action == "forget":
                    outcome = "forgotten" if await self._training_queue.forget(raw, labeler) else "known"
                else:
                    outcome = await self._training_queue.learn(TrainingRequest(raw, action == "spam", labeler, origin))
        except (MailfilterError, OSError) as error:
            cause = str(error) or "the ledger exceeded relay_timeout"
            self.counters.add("faults", "teaching")
            log.write_fields(log_fields | {"cause": cause})
            raise error if isinstance(error, MailfilterError) else TemporaryError(cause) from None
        self.counters.add("taught", action)
        log.write_fields(log_fields | {"changed": "no" if outcome == "known" else "yes"})
        return outcome

    def record_job_fault(self, job: MessageJob, kind: str, cause: str) -> None:
        self.counters.add("faults", kind)
        job.cause = f"{job.cause}; {cause}" if job.cause else cause

    def record_job_exception(self, job: MessageJob, error: Exception) -> None:
        if isinstance(error, OverloadedError):
            self.record_job_fault(job, "limit", str(error))
        else:
            self.record_job_fault(job, "internal", log.describe_exception(error))

    def report_refusal(
        self, job: MessageJob, reply: Reply, too_big_cause: str = "the message exceeds max_size"
    ) -> None:
        """Log a message that was refused before its end. `reply` is MESSAGE_TOO_BIG or INSUFFICIENT_MEMORY."""
        cause = too_big_cause if reply is MESSAGE_TOO_BIG else "the messages in progress have reached memory_limit"
        self.record_job_fault(job, "limit", cause)
        self.report_outcome(job, [reply])

    def report_outcome(self, job: MessageJob, replies: Sequence[Reply] = ()) -> None:
        seconds = time.monotonic() - job.started_at
        envelope = job.envelope
        if job.reservation:
            recipient_replies = [*replies] * len(envelope.recipients) if len(replies) == 1 else replies
            self._outbound_limiter.release(job.reservation, sum(not reply.ok for reply in recipient_replies))
        fields: dict[str, str | bytes] = {"way": job.protocol, "message_id": _extract_message_id(job.raw)}
        if envelope.can_divert:
            fields["queue_id"] = envelope.queue_id or (
                trace.parse_queue_id(job.raw) if envelope.has_received_field else ""
            )
            fields["client"] = envelope.client or ""
            fields["login"] = job.login
            fields["from"] = b"<%s>" % envelope.sender
            fields["to"] = b"<%s>" % b">,<".join(envelope.recipients)
            fields["recipients"] = str(len(envelope.recipients)) if len(envelope.recipients) > 1 else ""
        outcome = "tag"
        if job.decision:
            outcome, tag, *_ = job.decision
            fields |= {"score": f"{tag.get_rounded_scores()[0]:.1f}", "verdict": tag.verdict, "reason": tag.reason}
            fields["rules"] = ",".join(tag.rules)
            fields["action"] = outcome
            fields["outgoing"] = "yes" if job.decision.outgoing else ""
            fields["verification"] = envelope.verification.summary if envelope.verification else ""
            fields["warning"] = job.decision.warning
            self.counters.add(*(("outgoing",) if job.decision.outgoing else ("messages", job.protocol, tag.verdict)))
            self.recorder.add(job.raw, envelope, job.decision, replies, job.quarantine_id)
        self.counters.add("outcomes", get_outcome(outcome, replies))
        self.counters.record_latency(seconds)
        fields["reply"] = " | ".join(map(str, dict.fromkeys(replies)))
        fields["cause"] = job.cause
        fields["ms"] = f"{seconds * 1000:.1f}"
        log.write_fields(fields)


@lru_cache(maxsize=1024)
def is_allowed_peer(peer: str, settings: Settings) -> bool:
    address = ip_address(peer.partition("%")[0])
    return address.is_loopback or any(address in network for network in settings.networks)


def _extract_message_id(raw: bytes) -> bytes:
    raw_prefix = raw[:MIN_OFFLOAD_SIZE]
    match = _MESSAGE_ID_PATTERN.search(b"\n" + raw_prefix[: find_header_end(raw_prefix)])
    return match[1].strip() if match else b""
