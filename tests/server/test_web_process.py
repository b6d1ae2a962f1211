"""The daemon's supervision of the web process, with a fake web server."""

import os
import signal
import sys

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.errors import ConfigError
from mailfilter.server.process.validation import get_listen_addresses, validate_daemon_settings
from tests.support.commands import is_listening, wait_until
from tests.support.daemon import Daemon, connect

# The fake web server sends its PID and the threshold to each client.
FAKE_WEB_SCRIPT = """
import os, sys
from mailfilter.__main__ import main
from mailfilter.cli import serve
from mailfilter.server.process import daemon

def serve_fake_web(settings, sockets, parent_pipe_fd):
    while True:
        with sockets[0].accept()[0] as client:
            client.sendall(f"{os.getpid()} {settings.threshold}".encode())

serve._serve_web, serve._WEB_LIBRARIES = serve_fake_web, ()
daemon.WEB_RESTART_SECONDS, daemon.WEB_STOP_SECONDS = 0, 0.2
sys.exit(main())
"""
MISSING_EXTRA_SCRIPT = (
    "import sys; sys.modules['starlette'] = None; from mailfilter.__main__ import main; sys.exit(main())"
)


def test_web_process_restarts_reloads_and_blocks_neither_mail_nor_shutdown(hop, ham, home):
    def fetch_pid_and_threshold():
        with connect(daemon.ports["web"]) as client:
            pid, threshold = client.recv(100).split()
        return int(pid), float(threshold)

    with Daemon(
        "--relay", hop.address, protocols="smtp web", command=(sys.executable, "-c", FAKE_WEB_SCRIPT)
    ) as daemon:
        os.kill(first_pid := fetch_pid_and_threshold()[0], signal.SIGKILL)
        daemon.wait_for_log_line(f"web process {first_pid} was killed")
        assert fetch_pid_and_threshold()[0] != first_pid
        (home / "config.toml").write_text("threshold = 7")
        assert daemon.reload()
        wait_until(lambda: len(daemon.list_child_pids()) == 3)
        pid, threshold = fetch_pid_and_threshold()
        assert threshold == 7
        os.kill(pid, signal.SIGSTOP)
        assert daemon.send(ham).startswith("250")
        assert daemon.stop() == 0
        assert not is_listening(daemon.ports["web"])


def test_web_listener_keeps_default_smtp_port_and_requires_networks_outside_loopback():
    assert set(get_listen_addresses(load_settings(flags={"web": "127.0.0.1:9"}))) == {"smtp", "private", "web"}
    with pytest.raises(ConfigError, match="not a loopback address"):
        validate_daemon_settings(load_settings(flags={"web": "0.0.0.0:8025"}))


def test_missing_web_extra_is_reported_at_startup():
    with pytest.raises(AssertionError, match=r"need starlette.*`web` extra"):
        Daemon(protocols="spamd web", command=(sys.executable, "-c", MISSING_EXTRA_SCRIPT)).start()
