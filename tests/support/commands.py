"""Runs the installed command, and finds the other programs that tests need."""

import errno
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import forking

MAILFILTER = str(Path(sys.executable).with_name("mailfilter"))

# Below the ephemeral ports. Each is reserved by a socket that is bound to its counterpart in the next 10,000 ports.
_TEST_PORTS = range(12_000, 22_000)
_MAX_RESERVATION_COUNT = 100
_reservations = []


def run_mailfilter(*arguments, stdin=b"", env=None, status=0):
    """Run a command. Assert that it prints no traceback and, unless `status` is None, exits with `status`."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    command = [MAILFILTER, *map(str, arguments)]
    # Python reads variables such as LANG only at startup, and `filter` has its own startup path.
    if arguments[:1] == ("filter",) or not all(name.startswith("MAILFILTER_") for name in env or ()):
        result = subprocess.run(command, input=stdin, capture_output=True, env=environment, timeout=120)
    else:
        result = forking.run_forked(command, stdin, environment, timeout=120)
    assert b"Traceback" not in result.stderr, result.stderr.decode()
    assert status is None or result.returncode == status, result.stderr.decode()
    return result


def skip_missing_dependency(dependency):
    """Skip the test, or fail it if MAILFILTERTEST_SKIP_NOTHING is set, as it is in CI."""
    if os.environ.get("MAILFILTERTEST_SKIP_NOTHING"):
        pytest.fail(f"needs {dependency}")
    pytest.skip(f"needs {dependency}")


def require_program(name, *directories):
    path = os.pathsep.join([*map(str, directories), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or skip_missing_dependency(name)


def require_root():
    if os.geteuid() != 0:
        skip_missing_dependency("root")


def find_free_port():
    """Return a TCP and UDP port that neither the kernel nor another test process assigns before the caller binds it."""
    while True:
        port = secrets.choice(_TEST_PORTS)
        reservation = socket.socket()
        with socket.socket() as tcp_probe, socket.socket(type=socket.SOCK_DGRAM) as udp_probe:
            try:
                reservation.bind(("127.0.0.1", port + len(_TEST_PORTS)))
                tcp_probe.bind(("127.0.0.1", port))
                udp_probe.bind(("127.0.0.1", port))
            except OSError as error:
                reservation.close()
                if error.errno != errno.EADDRINUSE:
                    raise
                continue
        _reservations.append(reservation)
        if len(_reservations) > _MAX_RESERVATION_COUNT:
            _reservations.pop(0).close()
        return port


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.02)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
