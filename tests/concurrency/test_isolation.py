"""Crash isolation, from a single-threaded parent (fork) and from a multithreaded one (spawn)."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from mailfilter.concurrency.isolation import run_isolated

_LOCK = threading.Lock()
_SINGLE_THREADED_SOURCE = """
import os, signal, time
from mailfilter.concurrency import isolation

isolation.CHILD_TIMEOUT = 1
functions = lambda: 7, lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGSEGV), lambda: time.sleep(60)
print([isolation.run_isolated(function) for function in functions])
"""


def acquire_lock():
    return _LOCK.acquire(timeout=1)


def run_from_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(run_isolated, function).result()


def test_single_threaded_parent_gets_none_after_exception_crash_or_timeout():
    child = subprocess.run([sys.executable, "-c", _SINGLE_THREADED_SOURCE], capture_output=True, check=True)
    assert child.stdout == b"[7, None, None, None]\n"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (partial(os.write, 1, b"noise"), 5),
        (partial(divmod, 1, 0), None),
        (partial(signal.raise_signal, signal.SIGSEGV), None),
    ],
    ids=["output", "exception", "crash"],
)
def test_multithreaded_parent_gets_result_or_none(function, expected):
    assert run_from_thread(function) == expected


def test_child_does_not_inherit_lock_of_another_thread():
    with _LOCK:
        assert run_from_thread(acquire_lock) is True
