"""Calls a function in a child process, so that a crash in a C library terminates only that process.

A single-threaded caller forks, which is fast. A multithreaded caller spawns a new interpreter instead: a forked child
inherits the locks that other threads hold, and deadlocks on the first one that it needs.
"""

import os
import pickle
import resource
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

CHILD_TIMEOUT = 30

# The arguments are the parent's `sys.path`.
_BOOTSTRAP_SOURCE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _run_from_stdin; _run_from_stdin()"


def run_isolated[T](function: Callable[[], T]) -> T | None:
    """Return the result of `function`, or None if it crashed, raised or exceeded CHILD_TIMEOUT seconds.

    `function` and its result must be picklable. Raises OSError if no process can be started.
    """
    exit_status, output = _fork_child(function) if threading.active_count() == 1 else _spawn_child(function)
    return pickle.loads(output) if output and not exit_status else None


def _fork_child(function: Callable[[], object]) -> tuple[int, bytes]:
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb") as reader:
        try:
            if not (pid := os.fork()):
                _run_child(function, write_descriptor)
        finally:
            os.close(write_descriptor)
        output = reader.read()
    return os.waitpid(pid, 0)[1], output


def _spawn_child(function: Callable[[], object]) -> tuple[int, bytes]:
    import subprocess

    command = [sys.executable, "-c", _BOOTSTRAP_SOURCE, *sys.path]
    # In its own process group, so that Ctrl-C, on which the parent drains its work, is not mistaken for a crash.
    child = subprocess.run(command, input=pickle.dumps(function), stdout=subprocess.PIPE, process_group=0)
    return child.returncode, child.stdout


def _run_from_stdin() -> NoReturn:
    result_descriptor = os.dup(1)
    os.dup2(2, 1)  # output that a library prints must not corrupt the result
    _run_child(lambda: pickle.load(sys.stdin.buffer)(), result_descriptor)


def _run_child(function: Callable[[], object], result_descriptor: int) -> NoReturn:
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would contain users' mail
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(CHILD_TIMEOUT)
        with open(result_descriptor, "wb") as writer:
            writer.write(pickle.dumps(function()))
        os._exit(0)
    finally:
        os._exit(1)
