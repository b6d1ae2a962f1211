"""The generator that test_limited_process.py runs in a child process."""

import os
import signal


def iter_pid_then_run(statement):
    yield os.getpid()
    exec(statement, {"signal": signal})
