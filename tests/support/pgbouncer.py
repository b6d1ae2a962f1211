"""A private PgBouncer on loopback, in transaction mode, in front of the tests' PostgreSQL."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.commands import find_free_port, is_listening, require_program, wait_until
from tests.support.postgres import PASSWORD


@contextmanager
def run_pgbouncer(postgres, url):
    """Run PgBouncer, and yield the URL that reaches the database at `url` through it."""
    port, command = find_free_port(), [require_program("pgbouncer"), "pgbouncer.ini"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "users").write_text(f'"filter" "{PASSWORD}"\n')
        Path(directory, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
        )
        user_options = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if user_options:
            shutil.chown(directory, "postgres")
        with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL, **user_options) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield url.replace(f":{postgres.port}/", f":{port}/")
            finally:
                process.kill()
