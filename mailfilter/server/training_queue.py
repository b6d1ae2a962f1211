"""Stores a worker's training requests from dedicated threads, so that an unresponsive database blocks no mail.

Requests that arrive during a write are stored as one batch, in a single commit. The model sync fits them afterwards.
A failure raises MailfilterError for each affected request.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from mailfilter.engine import Filter
from mailfilter.server.scoring import ScoringScheduler
from mailfilter.store.feedback.database import open_or_create_feedback_store
from mailfilter.training.examples import Outcome

MAX_BATCH_SIZE = 100
DATABASE_TIMEOUT = 15
# SQLite creates the WAL for the first connection and checkpoints it after the last, which costs four more fsyncs than
# a commit. During a burst of requests, a spare connection therefore stays open, for this long at a time.
SPARE_CONNECTION_SECONDS = 1.0


class TrainingRequest(NamedTuple):
    """`origin` is the value that `forget --source` matches."""

    raw: bytes
    spam: bool
    labeler: str
    origin: str


class TrainingQueue:
    def __init__(self, engine: Filter, scheduler: ScoringScheduler) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()
        self._pending_requests: dict[asyncio.Future[Outcome], TrainingRequest] = {}
        self._store_task: asyncio.Task[None] | None = None
        self._spare_connection: ExitStack | None = None
        self._learn_executor = ThreadPoolExecutor(1)
        self._forget_executor = ThreadPoolExecutor(1)  # `forget` may block on a training run, and `learn` must not

    async def learn(self, request: TrainingRequest) -> Outcome:
        future: asyncio.Future[Outcome] = self._loop.create_future()
        self._pending_requests[future] = request
        if not self._store_task or self._store_task.done():
            self._store_task = self._loop.create_task(self._store_pending_requests())
        try:
            return await future
        finally:
            self._pending_requests.pop(future, None)  # after a timeout

    async def forget(self, raw: bytes, labeler: str) -> bool:
        """Remove the training example of `raw`, and return whether one was removed.

        Only the admin can remove another user's example.
        """
        forget_example = partial(self._engine.forget, raw, person=labeler)
        return await self._loop.run_in_executor(
            self._forget_executor, self._scheduler.run_with_crash_marker, self._engine, raw, forget_example
        )

    async def _store_pending_requests(self) -> None:
        while futures := list(self._pending_requests)[:MAX_BATCH_SIZE]:
            batch = [self._pending_requests.pop(future) for future in futures]
            results = await self._loop.run_in_executor(self._learn_executor, self._store_batch, batch)
            for future, result in zip(futures, results, strict=True):
                if future.done():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    def _store_batch(self, batch: list[TrainingRequest]) -> list[Outcome | Exception]:
        results: dict[int, Outcome | Exception] = {}
        examples = {}
        for index, (raw, spam, labeler, origin) in enumerate(batch):
            try:
                build_example = partial(self._engine.build_example, raw, spam=spam, origin=origin, user=labeler)
                examples[index] = self._scheduler.run_with_crash_marker(self._engine, raw, build_example)
            except Exception as error:
                results[index] = error
        try:
            self._open_spare_connection()
            outcomes = self._engine.submit_many(list(examples.values())) if examples else []
            results |= dict(zip(examples, outcomes, strict=True))
        except Exception as error:
            results |= dict.fromkeys(examples, error)
        return [results[index] for index in range(len(batch))]

    def _open_spare_connection(self) -> None:
        if not (self._spare_connection or self._engine.settings.database):
            self._spare_connection = ExitStack()
            submit_close = partial(self._learn_executor.submit, self._close_spare_connection)
            self._loop.call_soon_threadsafe(self._loop.call_later, SPARE_CONNECTION_SECONDS, submit_close)
            self._spare_connection.enter_context(open_or_create_feedback_store(self._engine.settings, DATABASE_TIMEOUT))

    def _close_spare_connection(self) -> None:
        spare, self._spare_connection = self._spare_connection, None
        if spare:
            spare.close()
