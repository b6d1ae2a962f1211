"""A private PostgreSQL on loopback, and fixtures that run a test on it, or on both databases.

`tests/conftest.py` registers the fixtures: `postgres`, `postgres_url` and `database_setting`.
"""

import atexit
import functools
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.commands import find_free_port, require_program, skip_missing_dependency, wait_until

PASSWORD = "Kx7hush9Qz"


class Postgres:
    def __init__(self, *, fsync=True):
        self._fsync = fsync
        self._bin_directory = (
            Path(require_program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).resolve().parent
        )
        self._user_options = {"user": "postgres", "group": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}
        self._database_counter = itertools.count()
        self.directory = Path(tempfile.mkdtemp(prefix="mailfilter-postgres-"))
        self.port = find_free_port()
        (self.directory / "password").write_text(PASSWORD)
        if self._user_options:
            for path in (self.directory, self.directory / "password"):
                shutil.chown(path, "postgres")
        initdb_arguments = "-D data -E UTF8 --no-locale --no-sync -U admin -A scram-sha-256 --pwfile password"
        assert self._run("initdb", initdb_arguments).wait() == 0, (self.directory / "log").read_text()
        self.start()
        self.execute_sql(f"CREATE ROLE filter LOGIN PASSWORD '{PASSWORD}'")

    def start(self):
        options = f"-c unix_socket_directories= -c fsync={self._fsync}"
        self._process = self._run("postgres", f"-D data -h 127.0.0.1 -p {self.port} {options}")
        self.pid = self._process.pid
        wait_until(lambda: self._run("pg_isready", f"-h 127.0.0.1 -p {self.port}").wait() == 0)

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # SIGTERM would wait for every client
        self._process.wait(60)

    def remove(self):
        self.stop()
        shutil.rmtree(self.directory)

    def get_url(self, name, user="filter"):
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def execute_sql(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.get_url("postgres", "admin"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create_database(self, options=""):
        name = f"mail{next(self._database_counter)}"
        self.execute_sql(f"CREATE DATABASE {name} OWNER filter {options}")
        return self.get_url(name)

    @contextmanager
    def simulate_outage(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def simulate_hang(self):
        """Suspend the server, so that the kernel accepts connections but nothing responds."""
        stopped_pids = [self.pid]
        os.kill(self.pid, signal.SIGSTOP)
        try:
            stopped_pids += self.list_child_pids()
            _send_signal_to_all(stopped_pids, signal.SIGSTOP)
            yield
        finally:
            _send_signal_to_all(stopped_pids, signal.SIGCONT)

    def list_child_pids(self):
        result = subprocess.run([require_program("pgrep"), "-P", str(self.pid)], capture_output=True)
        return [int(pid) for pid in result.stdout.split()]

    def _run(self, name, arguments):
        with open(self.directory / "log", "ab") as log:
            command = [self._bin_directory / name, *arguments.split()]
            return subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log, **self._user_options)


def _send_signal_to_all(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


@functools.cache
def _get_shared_server():
    """Return the server that all tests in this process share, starting it on the first call."""
    try:
        import psycopg  # noqa: F401
    except ImportError:
        skip_missing_dependency("psycopg")
    # With fsync, shutdown flushes every file of every test's database, which can exceed the timeout in `stop`.
    server = Postgres(fsync=False)
    atexit.register(server.remove)
    return server


@pytest.fixture
def postgres():
    return _get_shared_server()


@pytest.fixture
def postgres_url(postgres, home, monkeypatch):
    """The URL of an empty database, which is also set as MAILFILTER_DATABASE."""
    url = postgres.create_database()
    monkeypatch.setenv("MAILFILTER_DATABASE", url)
    return url


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.integration)])
def database_setting(request, home):
    """Run the test on both backends. The value is the `database` setting, which is empty for SQLite."""
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else ""
