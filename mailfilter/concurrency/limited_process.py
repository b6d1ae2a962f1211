"""Runs generators in reusable child processes that have memory and CPU time limits. Never raises an Exception.

A crash, a hang or an exception ends only that call, which returns the items yielded until then. A process starts on
first use, serves one call at a time, and exits when its parent does. It contains failures but drops no privileges.
"""

import os
import pickle
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

# In bytes of address space.
MEMORY_LIMIT = 256 << 20
# In seconds: CPU time per call, and wall time without a reply, which includes startup on a loaded machine.
CPU_TIMEOUT = 1.0
REPLY_TIMEOUT = 10.0
# A process is replaced after this many calls, so that a library's leaks cannot reach MEMORY_LIMIT.
_MAX_CALL_COUNT = 2000
# Further processes exit after their call, so that their memory is released after a burst.
_MAX_IDLE_PROCESS_COUNT = 2

# The arguments are the parent's `sys.path`.
_BOOTSTRAP_SOURCE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve_calls; _serve_calls()"


class CallResult(NamedTuple):
    """`is_complete` is false if the process could not start, died or timed out."""

    items: list[Any]
    cpu_seconds: float
    is_complete: bool = False


class _Process:
    def __init__(self) -> None:
        self.call_count = 0
        self.connection, child_connection = socket.socketpair()
        with child_connection:
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-c", _BOOTSTRAP_SOURCE, *sys.path],
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, child_connection.fileno(), 0),
                    # Libraries print warnings that quote the file, and the parent's output may be a message.
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                setpgroup=0,  # Ctrl-C must not reach it while the parent drains its work
                setsigmask=(),
                setsigdef=[signal.SIGPROF],
            )
        self.connection.settimeout(REPLY_TIMEOUT)

    def kill(self) -> None:
        self.connection.close()
        # If this program inherited SIGCHLD as ignored, an exited child is reaped immediately.
        with suppress(ProcessLookupError, ChildProcessError):
            if not os.waitpid(self.pid, os.WNOHANG)[0]:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


# `append` and `pop` are atomic, so threads need no lock.
_idle_processes: list[_Process] = []


def _release_inherited_processes() -> None:
    while _idle_processes:
        _idle_processes.pop().connection.close()


os.register_at_fork(after_in_child=_release_inherited_processes)


def run_limited(function_path: str, *arguments: object) -> CallResult:
    """Run the generator function at `function_path` ("module:name"), whose module only the child imports.

    `arguments` and the yielded items must be picklable.
    """
    items: list[Any] = []
    process = None
    try:
        process = _send_request(pickle.dumps((function_path, arguments, CPU_TIMEOUT)))
        with process.connection.makefile("rb") as reader:
            while isinstance(reply := pickle.load(reader), list):
                items += reply
        process.call_count += 1
        if process.call_count < _MAX_CALL_COUNT and len(_idle_processes) < _MAX_IDLE_PROCESS_COUNT:
            _idle_processes.append(process)
            process = None
        return CallResult(items, reply, is_complete=True)
    except OSError, EOFError, pickle.UnpicklingError:
        if process and len(_idle_processes) < _MAX_IDLE_PROCESS_COUNT:
            # Replace it now, or a series of failing calls would use up the processes that other threads have started.
            with suppress(OSError):
                _idle_processes.append(_Process())
        return CallResult(items, CPU_TIMEOUT)
    finally:
        if process:
            process.kill()


def _send_request(request: bytes) -> _Process:
    """Send `request` to an idle process, skipping any that was killed while idle, or else to a new one."""
    while True:
        try:
            process = _idle_processes.pop()
        except IndexError:
            process = _Process()
        try:
            process.connection.sendall(request, socket.MSG_NOSIGNAL)
        except OSError:
            process.kill()
            if not process.call_count:
                raise
        else:
            return process


def _serve_calls() -> None:
    """Answer each request with one list per yielded item, and then with the CPU time that the call took."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would contain users' mail
    inherited_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if not 0 <= inherited_limit <= MEMORY_LIMIT:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    connection = socket.socket(fileno=0)
    reader = connection.makefile("rb")
    while reader.peek(1):
        _serve_call(lambda reply: connection.sendall(pickle.dumps(reply)), *pickle.load(reader))
    os._exit(0)


def _serve_call(
    send_reply: Callable[[object], None], function_path: str, arguments: tuple[object, ...], cpu_timeout: float
) -> None:
    module_name, _, function_name = function_path.partition(":")
    function = getattr(import_module(module_name), function_name)
    started_at = time.process_time()
    # The default action of SIGPROF terminates the process, even inside native code.
    signal.setitimer(signal.ITIMER_PROF, cpu_timeout)
    try:
        for item in function(*arguments):
            send_reply([item])
    except MemoryError:
        os._exit(1)  # a library's state may be inconsistent
    except Exception:  # corrupt input, which is too common to justify a restart
        pass
    signal.setitimer(signal.ITIMER_PROF, 0)
    send_reply(time.process_time() - started_at)
