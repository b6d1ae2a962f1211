"""Runs several accounts' tasks in one thread, and decides when a failed task is retried.

A task is a generator that yields a delay in seconds wherever it would sleep, so that a waiting account blocks no other.
"""

import heapq
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from time import monotonic, sleep

from mailfilter.errors import MailfilterError, ServerRefusalError

INITIAL_BACKOFF_SECONDS = 1.0
# Providers penalize repeated refused commands, so those back off further than network failures.
MAX_BACKOFF_SECONDS, MAX_REFUSAL_BACKOFF_SECONDS = 120.0, 900.0
MAX_SUGGESTED_DELAY_SECONDS = 3600.0

type Task[Result] = Generator[Result | float]


def compute_retry_delay(error: MailfilterError, failure_count: int) -> float:
    """Return the exponential backoff after `failure_count` consecutive failures, or the server's delay if longer."""
    backoff: float = INITIAL_BACKOFF_SECONDS * 2 ** min(failure_count - 1, 30)
    if isinstance(error, ServerRefusalError):
        return max(min(backoff, MAX_REFUSAL_BACKOFF_SECONDS), min(error.suggested_delay, MAX_SUGGESTED_DELAY_SECONDS))
    return min(backoff, MAX_BACKOFF_SECONDS)


def run_tasks[Result](tasks: Sequence[Task[Result]]) -> Iterator[tuple[int, Result | MailfilterError | OSError]]:
    """Yield each result with its task's index. An account's error ends only its own task, and is yielded too."""
    with ExitStack() as stack:
        for task in tasks:
            stack.enter_context(closing(task))
        due_times = [(0.0, index) for index in range(len(tasks))]
        while due_times:
            due_time, index = heapq.heappop(due_times)
            if (delay := due_time - monotonic()) > 0:
                sleep(delay)
            try:
                item = next(tasks[index])
            except StopIteration:
                continue
            except (MailfilterError, OSError) as error:
                if isinstance(error, OSError) and not error.filename:  # such as a closed standard output
                    raise
                yield index, error
                continue
            heapq.heappush(due_times, (monotonic() + (item if isinstance(item, float) else 0), index))
            if not isinstance(item, float):
                yield index, item
