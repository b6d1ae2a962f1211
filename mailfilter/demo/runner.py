"""Runs the real commands on the sample mail, in a temporary home, and collects the result for each message.

A failed command raises MailfilterError with its last line of error output. `open_demo` removes everything on exit.
"""

import json
import os
import shlex
import smtplib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mailfilter.demo.sample import DOMAIN, RECIPIENT, SampleMail
from mailfilter.errors import MailfilterError
from mailfilter.message.headers.parsing import parse_subject

DAEMON_TIMEOUT = 60


class DemoResult(NamedTuple):
    """A delivered or quarantined message. `explanation` is the output of `explain --json` for it."""

    subject: str
    raw: bytes
    explanation: dict[str, Any]


class WebDemoInfo(NamedTuple):
    """The sign-in links, and the Maildir that receives the digest and released mail."""

    admin_link: str
    user_link: str
    inbox: Path


class DemoRunner:
    """Runs commands in `directory`. `show_command` is called with each command line to display."""

    def __init__(self, directory: Path, show_command: Callable[[str], None]) -> None:
        self._directory = directory
        self._show_command = show_command
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MAILFILTER_")}
        inherited.pop("NOTIFY_SOCKET", None)
        self._environment = inherited | {
            "MAILFILTER_HOME": str(directory / "home"),
            "MAILFILTER_LOCAL_DOMAINS": DOMAIN,
            "PYTHONUTF8": "1",
        }

    def train(self, samples: list[SampleMail]) -> str:
        """Train on `samples`, and return the summary that `train` prints."""
        for index, sample in enumerate(samples):
            path = self._directory / ("spam" if sample.spam else "ham") / f"{index:03}.eml"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(sample.raw)
        return self._run_command("train --ham ham --spam spam", echo=True).decode().strip()

    def send_samples(self, samples: list[SampleMail]) -> None:
        """Start the proxy, send it `samples` over SMTP, and stop it."""
        with self._run_daemon(_find_free_ports(1)[0]) as (_, client):
            for sample in samples:
                client.sendmail(sample.sender, RECIPIENT, sample.raw.replace(b"\n", b"\r\n"), ["BODY=8BITMIME"])

    def serve_pages(self, on_ready: Callable[[WebDemoInfo], None]) -> None:
        """Generate a week of mail, call `on_ready`, and serve the pages until interrupted or the daemon exits."""
        from mailfilter.demo.week import populate_sample_week

        populate_sample_week(self._directory / "home")
        smtp_port, web_port = _find_free_ports(2)
        web_flag = f"--web 127.0.0.1:{web_port}"
        with self._run_daemon(smtp_port, web_flag) as (daemon, client):
            client.quit()
            self._run_command(f"digest --relay maildir:inbox {web_flag}")
            admin_link, user_link = (
                self._run_command(f"link {web_flag} {user_flag}").decode().strip()
                for user_flag in ("", f"--for {RECIPIENT}")
            )
            on_ready(WebDemoInfo(admin_link, user_link, self._directory / "inbox"))
            if daemon.wait():
                raise OSError("it exited with an error")

    def list_delivered(self) -> list[DemoResult]:
        return [self._explain_message(path.read_bytes()) for path in sorted(self._directory.glob("inbox/new/*"))]

    def list_quarantined(self) -> list[DemoResult]:
        entries = map(json.loads, self._run_command("quarantine list --json").splitlines())
        return [self._explain_message(self._run_command(f"quarantine show --raw {entry['id']}")) for entry in entries]

    @contextmanager
    def _run_daemon(self, port: int, flags: str = "") -> Iterator[tuple[subprocess.Popen[bytes], smtplib.SMTP]]:
        """Start the daemon on `port`, and yield its process and a connected SMTP client."""
        line = f"serve --smtp 127.0.0.1:{port} --relay maildir:inbox --spam-action quarantine {flags}".strip()
        log_path = self._directory / "serve.log"
        self._show_command(f"mailfilter {line}")
        with (
            log_path.open("wb") as output,
            self._start_process(line, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as daemon,
        ):
            try:
                with _connect_to_daemon(port, daemon) as client:
                    yield daemon, client
            except OSError as error:
                raise MailfilterError(
                    f"the demo's daemon failed: {_get_last_line(log_path.read_bytes()) or error}"
                ) from None
            finally:
                daemon.terminate()
                daemon.wait()  # after Ctrl-C, Popen.__exit__ waits only briefly

    def _explain_message(self, raw: bytes) -> DemoResult:
        return DemoResult(parse_subject(raw), raw, json.loads(self._run_command("explain --json", stdin=raw)))

    def _run_command(self, line: str, *, stdin: bytes = b"", echo: bool = False) -> bytes:
        if echo:
            self._show_command(f"mailfilter {line}")
        with self._start_process(
            line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            output, errors = process.communicate(stdin)
        if process.returncode:
            raise MailfilterError(f"`mailfilter {line}` failed in the demo: {_get_last_line(errors)}")
        return output

    def _start_process(self, line: str, **streams: Any) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "mailfilter", *shlex.split(line)]
        return subprocess.Popen(command, cwd=self._directory, env=self._environment, **streams)


@contextmanager
def open_demo(show_command: Callable[[str], None]) -> Iterator[DemoRunner]:
    with tempfile.TemporaryDirectory(prefix="mailfilter-demo-") as directory:
        yield DemoRunner(Path(directory), show_command)


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _connect_to_daemon(port: int, daemon: subprocess.Popen[bytes]) -> smtplib.SMTP:
    deadline = time.monotonic() + DAEMON_TIMEOUT
    while True:
        try:
            return smtplib.SMTP("127.0.0.1", port, local_hostname="demo.example", timeout=DAEMON_TIMEOUT)
        except ConnectionRefusedError:
            if daemon.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _get_last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2]
