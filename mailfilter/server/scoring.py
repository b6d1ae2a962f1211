"""Schedules scoring within a worker, so that no message blocks the others or crashes the worker repeatedly.

Small messages are scored on the event loop, in batches when the worker is busy, which is much cheaper. Large messages
are scored in a thread. One that may have crashed a worker runs in an isolated process, and is `unsure` if that crashes.
A message that has to wait for the PDF and QR decoders is scored again by decoding_queues.py, so only it waits.
"""

import asyncio
import heapq
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from mailfilter.concurrency.blocking import WouldBlock, call_with_blocking_policy
from mailfilter.concurrency.isolation import run_isolated
from mailfilter.concurrency.offload import MIN_OFFLOAD_SIZE, run_offloaded
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.message.envelope import Envelope
from mailfilter.policy.decision import Decision
from mailfilter.server.crashes import CrashMarkers, compute_cell_index
from mailfilter.server.decoding_queues import DecodingQueues

# A worker that scored within the last BUSY_SECONDS waits this long to collect a batch.
BATCH_DELAY_SECONDS = 0.002
BUSY_SECONDS = 0.01
# A batch blocks the event loop, so its size is bounded, and a slow batch is followed by a delay.
MAX_BATCH_SIZE = 16
MAX_BATCH_BYTES = MIN_OFFLOAD_SIZE
SLOW_BATCH_SECONDS = 0.01
# That delay grows with the time per message, up to a limit. An SMTP transaction takes a dozen round trips, each of
# which would otherwise wait for a whole batch of expensive messages.
SLOW_BATCH_DELAY_FRACTION, MAX_BATCH_DELAY_SECONDS = 0.25, 0.05
# The priority is the arrival time plus this much per KB, so smaller messages go first but large ones never starve.
SECONDS_PER_KB = 0.05


@dataclass(order=True, slots=True)
class _ScoringRequest:
    due_at: float
    raw: bytes = field(compare=False)
    envelope: Envelope = field(compare=False)
    engine: Filter = field(compare=False)
    cell_index: int = field(compare=False)
    decision: asyncio.Future[Decision | None] = field(compare=False)


class ScoringScheduler:
    def __init__(self, crash_markers: CrashMarkers, report_fault: Callable[[str, str], None]) -> None:
        self._crash_markers = crash_markers
        self._loop = asyncio.get_running_loop()
        self._pending_requests: list[_ScoringRequest] = []  # a heap
        self._next_batch: asyncio.Handle | None = None
        self._busy_until = 0.0
        self._slow_batch_delay = 0.0  # 0 unless the last batch was slow
        self._isolation_executor = ThreadPoolExecutor(1)
        self._stored_batch_executor = ThreadPoolExecutor(1)
        self._decoding_queues = DecodingQueues(report_fault)

    async def verify(self, engine: Filter, raw: bytes, envelope: Envelope) -> Envelope:
        """Return `envelope` with its DNS results. A suspect is verified later, in the process that scores it."""
        from mailfilter.verification import verify_message

        cell_index = await run_offloaded(compute_cell_index, raw)
        if self._crash_markers.is_suspect(cell_index):
            return envelope
        return await verify_message(
            raw, envelope, engine.settings, lambda parse: self._run_parser(raw, envelope, cell_index, parse)
        )

    async def decide(self, engine: Filter, raw: bytes, envelope: Envelope, client_count: int = 1) -> Decision:
        """Score `raw`. A batch starts without further delay once `client_count` requests are pending."""
        cell_index = await run_offloaded(compute_cell_index, raw)
        if self._crash_markers.is_suspect(cell_index):
            return await self._loop.run_in_executor(
                self._isolation_executor, self._decide_suspect, engine, raw, envelope, cell_index
            )
        decide = partial(engine.decide, raw, envelope)
        if len(raw) >= MIN_OFFLOAD_SIZE:
            return await self._run_parser(raw, envelope, cell_index, decide)
        due_at = time.monotonic() + SECONDS_PER_KB * len(raw) / 1024
        request = _ScoringRequest(due_at, raw, envelope, engine, cell_index, self._loop.create_future())
        heapq.heappush(self._pending_requests, request)
        # Even an idle worker waits for the end of this event loop iteration, which may bring more messages.
        is_full = len(self._pending_requests) >= min(client_count, MAX_BATCH_SIZE)
        if not self._next_batch and time.monotonic() > self._busy_until:
            self._next_batch = self._loop.call_soon(self._score_batch)
        else:
            self._schedule_batch(immediate=is_full)
        return await request.decision or await self._run_parser(raw, envelope, cell_index, decide)

    def run_with_crash_marker[T](self, engine: Filter, raw: bytes, function: Callable[[], T]) -> T:
        """Call `function`, which parses `raw`, with the crash marker set. This blocks, so call it from a thread.

        Raises MailfilterError if `raw` is suspect and also crashes an isolated process.
        """
        cell_index = compute_cell_index(raw)
        if self._crash_markers.is_suspect(cell_index) and not run_isolated(partial(engine.decide, raw)):
            raise MailfilterError("reading this message crashes the filter")
        return self._call_marked([cell_index], function)

    async def run_stored_batch[T](self, raws: Sequence[bytes], function: Callable[[], T]) -> T:
        """Call `function`, which parses `raws`, in a thread. Raises MailfilterError if one of `raws` is suspect."""

        def call_marked() -> T:
            cell_indices = list(map(compute_cell_index, raws))
            if any(map(self._crash_markers.is_suspect, cell_indices)):
                raise MailfilterError("reading one of these messages may crash the filter")
            return self._call_marked(cell_indices, function)

        return await self._loop.run_in_executor(self._stored_batch_executor, call_marked)

    async def _run_parser[T](self, raw: bytes, envelope: Envelope, cell_index: int, function: Callable[[], T]) -> T:
        """Call `function`, which parses `raw`, where it blocks no other kind of message. Raises OverloadedError."""
        parse = partial(self._call_marked, [cell_index], function)
        return await self._decoding_queues.run_parser(raw, parse, can_defer=envelope.can_divert)

    def _call_marked[T](self, cell_indices: Sequence[int], function: Callable[[], T]) -> T:
        for cell_index in cell_indices:
            self._crash_markers.mark(cell_index)
        try:
            return function()
        finally:
            for cell_index in cell_indices:
                self._crash_markers.clear(cell_index)

    def _schedule_batch(self, immediate: bool) -> None:
        """Schedule the next batch. At most one runs per event loop iteration, so I/O is served between batches."""
        if immediate and not self._slow_batch_delay:
            if self._next_batch:
                self._next_batch.cancel()
            self._next_batch = self._loop.call_soon(self._score_batch)
        elif not self._next_batch:
            self._next_batch = self._loop.call_later(
                max(BATCH_DELAY_SECONDS, self._slow_batch_delay), self._score_batch
            )

    def _score_batch(self) -> None:
        started_at, pending, self._next_batch = time.monotonic(), self._pending_requests, None
        batch = [heapq.heappop(pending)]
        remaining_bytes = MAX_BATCH_BYTES - len(batch[0].raw)
        while pending and len(batch) < MAX_BATCH_SIZE and pending[0].engine is batch[0].engine:
            if (remaining_bytes := remaining_bytes - len(pending[0].raw)) < 0:
                break
            batch.append(heapq.heappop(pending))
        try:
            for request, decision in zip(batch, self._decide_many(batch), strict=True):
                request.decision.set_result(decision)
        except Exception as error:  # a bug, which must not leave the futures unresolved
            for request in batch:
                if not request.decision.done():
                    request.decision.set_exception(error)
        now = time.monotonic()
        self._busy_until, seconds = now + BUSY_SECONDS, now - started_at
        delay = min(SLOW_BATCH_DELAY_FRACTION * seconds / len(batch), MAX_BATCH_DELAY_SECONDS)
        self._slow_batch_delay = delay if seconds > SLOW_BATCH_SECONDS else 0
        if pending:
            self._schedule_batch(immediate=True)

    def _decide_many(self, batch: list[_ScoringRequest]) -> Sequence[Decision | None]:
        """Return None for each message that has to wait for a decoder."""
        messages = [(request.raw, request.envelope) for request in batch]
        decide = partial(call_with_blocking_policy, "raise", partial(batch[0].engine.decide_many, messages))
        with suppress(WouldBlock):
            return self._call_marked([request.cell_index for request in batch], decide)
        return [self._decide_many([request])[0] for request in batch] if len(batch) > 1 else [None]

    def _decide_suspect(self, engine: Filter, raw: bytes, envelope: Envelope, cell_index: int) -> Decision:
        decision = engine.decide_isolated(raw, envelope)
        # An allowlist or blocklist may override a crash, so only the reason `model` shows that parsing succeeded.
        if decision.reason == "model":
            self._crash_markers.clear(cell_index)
        return decision
