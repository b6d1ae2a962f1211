"""Reuse, limits and failure containment of the child processes."""

import os
import signal
from functools import partial

import pytest

from mailfilter.concurrency import limited_process
from mailfilter.concurrency.isolation import run_isolated
from mailfilter.concurrency.limited_process import run_limited

# A separate module, so that the child does not import pytest.
_HELPERS = "tests.concurrency.limited_functions"


def get_child_pid():
    return run_limited(f"{_HELPERS}:iter_pid_then_run", "pass").items[0]


@pytest.mark.parametrize("statement", ["pass", "1 / 0", "print('noise', flush=True)"])
def test_process_is_reused_after_return_or_exception(statement, capfd):
    pid = get_child_pid()
    result = run_limited(f"{_HELPERS}:iter_pid_then_run", statement)
    assert (result.items, result.is_complete, get_child_pid()) == ([pid], True, pid)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "statement",
    ["signal.raise_signal(signal.SIGSEGV)", "sum(range(10**15))", "bytearray(300 << 20)"],
    ids=["crash", "native loop", "memory"],
)
def test_failure_keeps_earlier_items_and_replaces_process(statement, monkeypatch):
    monkeypatch.setattr(limited_process, "CPU_TIMEOUT", 0.1)
    pid = get_child_pid()
    assert run_limited(f"{_HELPERS}:iter_pid_then_run", statement) == ([pid], 0.1, False)
    assert get_child_pid() != pid
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_blocked_process_is_killed_after_reply_timeout():
    pid = get_child_pid()
    limited_process._idle_processes[-1].connection.settimeout(0.2)
    assert not run_limited(f"{_HELPERS}:iter_pid_then_run", "signal.pause()").is_complete
    assert get_child_pid() != pid
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_failing_calls_leave_other_idle_processes_alive(monkeypatch):
    monkeypatch.setattr(limited_process, "_idle_processes", [])
    pid = get_child_pid()
    limited_process._idle_processes.append(limited_process._Process())
    for _ in range(2):
        assert not run_limited(f"{_HELPERS}:iter_pid_then_run", "signal.raise_signal(signal.SIGKILL)").is_complete
    limited_process._idle_processes.pop().kill()
    assert get_child_pid() == pid
    limited_process._idle_processes.pop().kill()


def test_process_killed_while_idle_is_replaced():
    pid = get_child_pid()
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert get_child_pid() != pid


def test_forked_parent_starts_its_own_process():
    pid = get_child_pid()
    result = run_isolated(partial(run_limited, f"{_HELPERS}:iter_pid_then_run", "pass"))
    assert result.is_complete and result.items != [pid]
    assert get_child_pid() == pid
