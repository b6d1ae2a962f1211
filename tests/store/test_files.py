"""Atomic file replacement."""

import fcntl
import os
import signal

import pytest

from mailfilter.store.files import write_atomically


@pytest.fixture(params=["with O_TMPFILE", "without O_TMPFILE"])
def uses_named_temporary_file(request, monkeypatch):
    if request.param == "without O_TMPFILE":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    return not hasattr(os, "O_TMPFILE")


def test_temporary_file_of_killed_writer_is_removed(tmp_path, uses_named_temporary_file):
    if not (child_pid := os.fork()):
        try:
            with write_atomically(tmp_path / "monday") as file:
                file.write(b"mail" * 10_000)
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child_pid, 0)
    assert len(os.listdir(tmp_path)) == uses_named_temporary_file
    with write_atomically(tmp_path / "tuesday") as file:
        file.write(b"mail")
    assert os.listdir(tmp_path) == ["tuesday"]
    assert (tmp_path / "tuesday").stat().st_mode & 0o777 == 0o600


def test_temporary_file_in_use_is_not_removed(tmp_path, uses_named_temporary_file):
    with write_atomically(tmp_path / "slow") as slow_file:
        slow_file.write(b"mail" * 10_000)
        with write_atomically(tmp_path / "quick"):
            pass
    assert (tmp_path / "slow").read_bytes() == b"mail" * 10_000


def test_temporary_file_removed_before_it_is_locked_is_recreated(tmp_path, uses_named_temporary_file, monkeypatch):
    def lock_after_concurrent_write(descriptor, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        with write_atomically(tmp_path / "second"):
            pass
        flock(descriptor, operation)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lock_after_concurrent_write)
    with write_atomically(tmp_path / "first") as file:
        file.write(b"mail")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]
    assert (tmp_path / "first").read_bytes() == b"mail"
