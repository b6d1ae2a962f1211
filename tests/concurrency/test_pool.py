import os
import signal
import time

import pytest

from mailfilter.concurrency import pool
from mailfilter.concurrency.pool import map_in_parallel, run_pipeline
from mailfilter.errors import MailfilterError, TemporaryError


@pytest.fixture(autouse=True)
def two_cpus(monkeypatch):
    monkeypatch.setattr(pool, "count_cpus", lambda: 2)
    monkeypatch.setattr(pool.gc, "freeze", lambda: None)


def attach_pid(task):
    return task, os.getpid()


def has_exited(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def test_results_are_ordered_regardless_of_size():
    tasks = [bytes([number]) * (3_000_000 if number % 40 == 7 else number) for number in range(100)]
    results, pids = zip(*map_in_parallel(attach_pid, tasks, len), strict=True)
    assert list(results) == tasks
    assert pids[0] == os.getpid() not in pids[1:]
    assert all(map(has_exited, pids[1:]))


def test_small_workload_runs_in_parent():
    assert list(map_in_parallel(attach_pid, "abc")) == [(task, os.getpid()) for task in "abc"]


def test_low_file_size_limit_runs_tasks_in_parent(monkeypatch):
    monkeypatch.setattr(pool.resource, "getrlimit", lambda _: (100_000, 100_000))
    assert list(map_in_parallel(attach_pid, range(20))) == [(task, os.getpid()) for task in range(20)]


def test_worker_exception_is_raised_in_result_order():
    results = map_in_parallel(lambda number: 60 // number, [1, 2, 3, 4, 5, 6, 0, 10])
    assert [next(results) for _ in range(6)] == [60, 30, 20, 15, 12, 10]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_tasks_before_iteration_error_are_completed():
    def iter_tasks():
        yield from range(10)
        raise MailfilterError("the server hung up")

    results = []
    with pytest.raises(MailfilterError, match="hung up"):
        results.extend(map_in_parallel(str, iter_tasks()))
    assert results == list("0123456789")


def test_killed_worker_raises_temporary_error():
    with pytest.raises(TemporaryError, match="killed"):
        list(map_in_parallel(lambda number: number == 9 and os.kill(os.getpid(), signal.SIGKILL), range(20)))


def test_closing_result_iterator_terminates_workers():
    results = map_in_parallel(attach_pid, range(1000))
    _, (_, worker_pid) = next(results), next(results)
    results.close()
    assert has_exited(worker_pid)


def test_prefetch_is_bounded_by_task_size():
    tasks = iter(range(100))
    results = map_in_parallel(str, tasks, lambda _: 10 << 20)
    assert [next(results), next(results)] == ["0", "1"]
    assert next(tasks) == 4


def test_workers_start_before_second_stage_is_created():
    read_descriptor, write_descriptor = os.pipe()

    def create_second_stage():
        assert os.read(read_descriptor, 1) == b"!"
        return attach_pid

    with open(read_descriptor), open(write_descriptor):
        results = run_pipeline(
            lambda task: task * os.write(write_descriptor, b"!"), create_second_stage, range(3), int, int
        )
        assert list(results) == [(task, os.getpid()) for task in range(3)]


def test_slow_second_stage_is_parallelized():
    def attach_pid_slowly(task):
        deadline = time.process_time() + 0.005
        while time.process_time() < deadline:
            pass
        return attach_pid(task)

    results, pids = zip(*run_pipeline(abs, lambda: attach_pid_slowly, range(20), int, int), strict=True)
    assert results == tuple(range(20))
    assert pids[0] == os.getpid() != pids[-1]
