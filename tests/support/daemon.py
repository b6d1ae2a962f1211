"""Runs the daemon as a subprocess, and provides SMTP, LMTP and spamd clients for it.

with NextHop() as hop, Daemon("--relay", hop.address, protocols="smtp milter") as daemon:
    daemon.send(raw)
    assert hop.messages[0].raw.endswith(...)
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.commands import MAILFILTER, find_free_port, wait_until

GTUBE = "XJS*C4JDBQADN1.NSBN3*2IDNEN*GTUBE-STANDARD-ANTI-UBE-TEST-EMAIL*C.34X"


class Daemon:
    """`ports` maps each of `protocols` to a free loopback port. `command` may prefix mailfilter with a wrapper."""

    def __init__(self, *flags, protocols="smtp", workers=1, env=None, command=(MAILFILTER,)):
        self.ports = {protocol: find_free_port() for protocol in protocols.split()}
        listener_arguments = [
            argument for protocol, port in self.ports.items() for argument in (f"--{protocol}", f"127.0.0.1:{port}")
        ]
        self._argv = [*command, "serve", "--workers", *map(str, (workers, *listener_arguments, *flags))]
        self._env = {name: str(value) for name, value in (env or {}).items()}
        self._log_file = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (read after the daemon has stopped)
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()
        if exc_info[0]:
            print(self.log[-5000:])
        else:
            # A whole word, because libpq reports an outage as "server closed the connection unexpectedly".
            assert not re.search(r"Traceback|unexpected\b", self.log), self.log[-5000:]

    def start(self):
        """Start the daemon and wait until it is ready. It can restart on the same ports after `stop` or `kill`."""
        ready_count = self.log.count(": ready: ")
        self.process = subprocess.Popen(
            self._argv, stdout=self._log_file, stderr=self._log_file, env=os.environ | self._env, start_new_session=True
        )
        try:
            wait_until(lambda: self.log.count(": ready: ") > ready_count or self.process.poll() is not None, 60)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """Send SIGTERM and return the exit status."""
        self.process.terminate()
        return self.process.wait(90)

    def kill(self):
        """Send SIGKILL to the daemon's process group, which `start` created."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def reload(self):
        """Send SIGHUP and return whether the new settings were accepted."""
        log_offset = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        return not wait_until(lambda: re.search(": (not )?reloaded", self.log[log_offset:]))[1]

    @property
    def log(self):
        return os.pread(self._log_file.fileno(), os.fstat(self._log_file.fileno()).st_size, 0).decode()

    def wait_for_log_line(self, text):
        """Wait for a log line that contains `text`, and return it."""
        return wait_until(lambda: next((line for line in self.log.splitlines() if text in line), None))

    def list_child_pids(self):
        """Return the PIDs of the workers, the model sync process and the web server."""
        pid = self.process.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def list_worker_pids(self):
        """Return the PIDs of the children that run an event loop."""

        def has_event_loop(pid):
            with contextlib.suppress(OSError):
                return any("eventpoll" in os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())

        return [child for child in self.list_child_pids() if has_event_loop(child)]

    def connect(self, protocol="smtp"):
        """Return an SMTP or LMTP client that has sent EHLO or LHLO."""
        client = SmtpClient(self.ports[protocol])
        client.ehlo_reply = client.send_command("LHLO test" if protocol == "lmtp" else "EHLO test")
        return client

    def send(self, raw, sender="a@example.org", recipients=("b@example.net",)):
        """Send one message over a new SMTP connection, and return the last reply."""
        with self.connect() as client:
            return client.send(raw, sender, recipients)


class SmtpClient:
    """An SMTP client that sends commands verbatim. `address` is a loopback port or a Unix socket path."""

    def __init__(self, address):
        self.socket = connect(address)
        self._reader = self.socket.makefile("rb")
        self.banner = self.read_reply()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._reader.close()
        self.socket.close()

    def read_reply(self):
        """Return the reply's lines joined by newlines, or "" if the connection is closed."""
        lines = [self._reader.readline()]
        while lines[-1][3:4] == b"-":
            lines.append(self._reader.readline())
        return b"".join(lines).decode(errors="replace").replace("\r\n", "\n").rstrip("\n")

    def send_command(self, command):
        self.socket.sendall((command if isinstance(command, bytes) else command.encode()) + b"\r\n")
        return self.read_reply()

    def begin_transaction(self, sender="a@example.org", recipients=("b@example.net",)):
        """Send MAIL, RCPT and DATA. Return the 354 reply, or the first rejection."""
        for command in (f"MAIL FROM:<{sender}>", *(f"RCPT TO:<{recipient}>" for recipient in recipients), "DATA"):
            if not (reply := self.send_command(command)).startswith("2"):
                break
        return reply

    def send(self, raw, sender="a@example.org", recipients=("b@example.net",)):
        reply = self.begin_transaction(sender, recipients)
        return self.send_command(re.sub(rb"(?m)^\.", b"..", to_crlf(raw)) + b".") if reply.startswith("354") else reply


def connect(address):
    connection = socket.socket(socket.AF_INET if isinstance(address, int) else socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", address) if isinstance(address, int) else str(address))
    return connection


def send_spamd_request(address, verb, raw=b"", fields="", version="1.5"):
    """Send one spamd request. Return the response's header as text, and its body."""
    with connect(address) as connection, connection.makefile("rb") as response:
        connection.sendall(f"{verb} SPAMC/{version}\r\n{fields}Content-length: {len(raw)}\r\n\r\n".encode() + raw)
        header, _, body = response.read().partition(b"\r\n\r\n")
    return header.decode(), body


def to_crlf(raw):
    return raw.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def split_filter_fields(raw):
    """Return the filter's header fields at the start of `raw`, by name, and the rest of the message."""
    fields = {}
    while field := re.match(rb"(X-Spam-Flag|X-Spam-Level|X-Spam-Status|X-Mailfilter): ([^\r\n]*)\r?\n", raw):
        assert field[1].decode() not in fields
        fields[field[1].decode()] = field[2].decode()
        raw = raw[field.end() :]
    return fields, raw
