"""An ordered parallel `map` with a bounded number of pending tasks. Small workloads run in the calling process.

Workers are forked, so this is for commands and not for multithreaded programs. A worker's exception is raised in
place of its result, and a worker's death raises TemporaryError.

concurrent.futures is not used, because it needs threads in the parent. They stall while the parent loads a library,
which would stall the workers too.
"""

import gc
import os
import pickle
import resource
import select
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NoReturn

from mailfilter.errors import TemporaryError

# Each worker uses tens of megabytes, and training must stay under 500 MB.
MAX_WORKER_COUNT = 4
# Enough to keep the workers busy while the parent loads its libraries.
_MAX_PENDING_TASK_COUNT = 32
_MAX_PENDING_SIZE = 24 << 20
# Tasks are passed through files, which `ulimit -f` limits. A task may contain a message of 80 MB.
_MAX_FILE_SIZE = 128 << 20
# Fewer tasks than this do not amortize a worker's startup cost.
_TASKS_PER_WORKER = 2
# If the parent would only wait for the workers, forking is worthwhile from this many tasks.
_MIN_TASK_COUNT = 5
# One or two slow tasks may be due to lazy loading.
_MAX_CONSECUTIVE_SLOW_COUNT = 3


def map_in_parallel[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], get_size: Callable[[Task], int] = lambda _: 0
) -> Iterator[Result]:
    """Yield `function(task)` for each of `tasks`, in order. `get_size` returns a task's size in bytes."""
    remaining_tasks = iter(tasks)
    # The first task runs in the parent, so that the workers inherit what it imports and loads.
    yield from map(function, islice(remaining_tasks, 1))
    with ExitStack() as stack:
        yield from _start_workers(stack, function, remaining_tasks, get_size, _MIN_TASK_COUNT)


def run_pipeline[Task, Intermediate, Result](
    first_stage: Callable[[Task], Intermediate],
    create_second_stage: Callable[[], Callable[[Intermediate], Result]],
    tasks: Iterable[Task],
    get_size: Callable[[Task], int],
    get_intermediate_size: Callable[[Intermediate], int],
) -> Iterator[Result]:
    """Run `first_stage` on each task in workers, then in the parent the function that `create_second_stage` returns.

    The second stage's resources are thus loaded only once, while the workers are already running. If the parent cannot
    keep up with them, the second stage is parallelized too. The size functions return bytes.
    """
    with ExitStack() as stack:
        timed_intermediates = _start_workers(stack, partial(_run_timed, first_stage), iter(tasks), get_size, 2)
        second_stage = create_second_stage()
        slow_count = 0
        for intermediate, first_stage_seconds in timed_intermediates:
            result, second_stage_seconds = _run_timed(second_stage, intermediate)
            yield result
            slow_count = (
                slow_count + 1
                if second_stage_seconds * (min(count_cpus(), MAX_WORKER_COUNT) - 1) > first_stage_seconds
                else 0
            )
            if slow_count == _MAX_CONSECUTIVE_SLOW_COUNT:
                yield from map_in_parallel(
                    second_stage, (intermediate for intermediate, _ in timed_intermediates), get_intermediate_size
                )


def count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run_timed[Task, Result](function: Callable[[Task], Result], task: Task) -> tuple[Result, float]:
    start = time.process_time()
    return function(task), time.process_time() - start


def _start_workers[Task, Result](
    stack: ExitStack,
    function: Callable[[Task], Result],
    tasks: Iterator[Task],
    get_size: Callable[[Task], int],
    min_task_count: int,
) -> Iterator[Result]:
    """Return the results. Workers start before this returns, given `min_task_count` tasks or very large ones."""
    tasks = stack.enter_context(defer_iteration_error(tasks))
    initial_tasks: deque[Task] = deque()
    for task in tasks:
        initial_tasks.append(task)
        if len(initial_tasks) == min_task_count or sum(map(get_size, initial_tasks)) > _MAX_PENDING_SIZE:
            break
    else:
        return map(function, initial_tasks)
    tasks = chain((initial_tasks.popleft() for _ in range(len(initial_tasks))), tasks)
    if count_cpus() == 1 or 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _MAX_FILE_SIZE:
        return map(function, tasks)
    pool = stack.enter_context(_ProcessPool(function, tasks, get_size))
    pool.submit_tasks()
    return pool.iter_results()


@contextmanager
def defer_iteration_error[Task](tasks: Iterator[Task]) -> Iterator[Iterator[Task]]:
    """Defer an exception from iterating `tasks` until the tasks yielded before it have produced their results."""
    errors = []

    def iter_tasks() -> Iterator[Task]:
        try:
            yield from tasks
        except Exception as error:
            errors.append(error)

    yield iter_tasks()
    if errors:
        raise errors[0]


class _ProcessPool(ExitStack):
    """Passes each task, and then its result, through one of a set of files, so that no writer blocks on a reader.

    Pipes carry only file indices: one task pipe that all workers share, and one result pipe per worker.
    """

    def __init__(self, function: Callable[[Any], Any], tasks: Iterator[Any], get_size: Callable[[Any], int]) -> None:
        super().__init__()
        self._function, self._tasks, self._get_size = function, tasks, get_size
        self._files = [self.enter_context(_open_anonymous_file()) for _ in range(_MAX_PENDING_TASK_COUNT)]
        self._free_file_indices = list(range(_MAX_PENDING_TASK_COUNT))
        # Task size in bytes by file index, oldest task first.
        self._pending: dict[int, int] = {}
        self._finished: set[int] = set()
        self._task_reader, self._task_writer = self._open_pipe()
        self._result_poller = select.poll()
        self._worker_count = 0

    def submit_tasks(self) -> None:
        while (
            self._free_file_indices
            and sum(self._pending.values()) <= _MAX_PENDING_SIZE
            and (next_tasks := list(islice(self._tasks, 1)))
        ):
            file_index = self._free_file_indices.pop()
            _write_pickle(self._files[file_index], next_tasks[0])
            self._pending[file_index] = self._get_size(next_tasks[0])
            self._task_writer.write(bytes([file_index]))
            has_backlog = (
                len(self._pending) > _TASKS_PER_WORKER * self._worker_count or self._pending[file_index] > 1 << 20
            )
            if has_backlog and self._worker_count < min(count_cpus(), MAX_WORKER_COUNT):
                self._add_worker()

    def iter_results(self) -> Iterator[Any]:
        while self._pending:
            file_index = next(iter(self._pending))
            while file_index not in self._finished:
                for descriptor, _ in self._result_poller.poll():
                    if not (finished_indices := os.read(descriptor, _MAX_PENDING_TASK_COUNT)):
                        raise TemporaryError("a worker process was killed; run the command again")
                    self._finished.update(finished_indices)
            result, error = _consume_pickle(self._files[file_index])
            if error:
                raise error
            self._finished.remove(file_index)
            del self._pending[file_index]
            self._free_file_indices.append(file_index)
            yield result
            self.submit_tasks()

    def _open_pipe(self) -> tuple[IO[bytes], IO[bytes]]:
        read_descriptor, write_descriptor = os.pipe()
        return self.enter_context(open(read_descriptor, "rb", 0)), self.enter_context(open(write_descriptor, "wb", 0))

    def _add_worker(self) -> None:
        result_reader, result_writer = self._open_pipe()
        gc.freeze()  # otherwise the collector would write to, and so copy, every page that the worker inherits
        if not (pid := os.fork()):
            self._run_worker(result_reader, result_writer)
        self.callback(_kill_worker, pid)
        result_writer.close()
        self._result_poller.register(result_reader, select.POLLIN)
        self._worker_count += 1

    def _run_worker(self, result_reader: IO[bytes], result_writer: IO[bytes]) -> NoReturn:
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            # Leave the parent as the only holder of its pipe ends, so that its death terminates this loop.
            self._task_writer.close()
            result_reader.close()
            while index_byte := self._task_reader.read(1):
                file = self._files[index_byte[0]]
                outcome: tuple[object, Exception | None]
                try:
                    outcome = self._function(_consume_pickle(file)), None
                except Exception as error:
                    outcome = None, error
                _write_pickle(file, outcome)
                result_writer.write(index_byte)
        finally:
            os._exit(1)


def _open_anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("mailfilter"), "r+b", 0)
    from tempfile import TemporaryFile

    return TemporaryFile(buffering=0)


def _write_pickle(file: IO[bytes], value: object) -> None:
    with open(file.fileno(), "wb", closefd=False) as buffered:
        buffered.seek(0)
        pickle.dump(value, buffered, pickle.HIGHEST_PROTOCOL)


def _consume_pickle(file: IO[bytes]) -> Any:
    with open(file.fileno(), "rb", closefd=False) as buffered:
        buffered.seek(0)
        value = pickle.load(buffered)
    file.truncate(0)
    return value


def _kill_worker(pid: int) -> None:
    # If this program inherited SIGCHLD as ignored, an exited worker is reaped immediately.
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
