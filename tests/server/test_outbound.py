"""`outbound_limit` and blocked logins in the daemon. tests/deploy/test_submission.py uses a real Postfix."""

import asyncio
import fcntl
import json
import time
from urllib.request import urlopen

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.message.envelope import Envelope
from mailfilter.policy.logins import find_login, is_login_blocked
from mailfilter.server import outbound
from mailfilter.store.outbound_usage import DIRECTORY_NAME, reserve_recipients
from tests.support.commands import run_mailfilter
from tests.support.daemon import Daemon
from tests.support.mail import make_message

LOGIN = "ann@example.net"


def make_submission(login=LOGIN, protocol="ESMTPSA"):
    received = f"Received: from pc (pc [192.0.2.1])\n\t(Authenticated sender: {login})\n\tby mx with {protocol} id 4A\n"
    return make_message(headers=received)


def send_submission(daemon, recipient_count, login=LOGIN):
    recipients = [f"r{index}@far.example" for index in range(recipient_count)]
    return daemon.send(make_submission(login), recipients=recipients)[:9]


@pytest.mark.parametrize(
    ("raw", "envelope", "expected"),
    [
        (make_submission("Ann"), Envelope(), LOGIN),
        (make_submission("ANN+x@Example.NET"), Envelope(), LOGIN),
        (make_submission("root"), Envelope(), "root"),
        (make_submission("bob"), Envelope(has_received_field=False, login="ann"), LOGIN),
        (make_submission(), Envelope(has_received_field=False), ""),
        (make_submission(protocol="ESMTP"), Envelope(), ""),
        (b"Received: from a (a [192.0.2.2]) by mx with ESMTPSA\n" + make_submission(), Envelope(), ""),
    ],
)
def test_login_comes_only_from_mail_server(raw, envelope, expected):
    assert find_login(raw, envelope, load_settings(flags={"local_domains": "example.net"})) == expected


@pytest.mark.parametrize(
    ("entry", "divert", "expected"),
    [
        ("Ann@Example.net", True, True),
        (LOGIN, False, False),
        ("example.net", True, False),
        ("*.net", True, False),
        ("ann+news@example.net", True, False),
    ],
)
def test_only_full_address_entry_blocks_login(entry, divert, expected):
    settings = load_settings(flags={"block_senders": entry, "divert_authenticated": divert})
    assert is_login_blocked(LOGIN, settings) == expected


def test_limit_is_reported_and_survives_restart(hop):
    with Daemon("--relay", hop.address, "--outbound-limit", 5, protocols="smtp metrics", workers=2) as daemon:
        replies = [send_submission(daemon, count) for count in (3, 3, 2, 1)]
        assert replies == ["250 2.0.0", "451 4.7.1", "250 2.0.0", "451 4.7.1"]
        assert f"login={LOGIN}" in daemon.wait_for_log_line("outbound_limit of 5")
        daemon.kill()
        daemon.start()
        assert send_submission(daemon, 1) == "451 4.7.1"
        assert send_submission(daemon, 1, "bob@example.net") == "250 2.0.0"
        with urlopen(f"http://127.0.0.1:{daemon.ports['metrics']}/metrics", timeout=30) as response:
            samples = [line for line in response.read().decode().splitlines() if "login=" in line]
    assert samples == [f'mailfilter_outbound_limit_exceeded{{login="{LOGIN}"}} 1.0']
    assert [len(message.recipients) for message in hop.messages] == [3, 2, 1]
    status = json.loads(run_mailfilter("status", "--json").stdout)
    assert not status["healthy"]
    assert LOGIN in status["advice"][0] and "accepted: 5, messages deferred: 3" in status["advice"][0]


def test_retries_count_once_and_counter_failure_passes_mail(hop, home):
    with Daemon("--relay", hop.address, "--outbound-limit", 4) as daemon:
        hop.script["."] = "452 4.3.1 full"
        assert [send_submission(daemon, 2) for _ in range(4)] == ["452 4.3.1"] * 4
        hop.script.clear()
        assert [send_submission(daemon, 2) for _ in range(3)] == ["250 2.0.0", "250 2.0.0", "451 4.7.1"]
        (home / DIRECTORY_NAME).rename(home / "renamed")
        (home / DIRECTORY_NAME).touch()
        assert send_submission(daemon, 2) == "250 2.0.0"
        daemon.wait_for_log_line(f"outbound_limit was not applied to {LOGIN}")


def test_counter_timeout_passes_mail(home, monkeypatch):
    monkeypatch.setattr(outbound, "COUNTER_TIMEOUT", 0.01)
    reserve_recipients(home, LOGIN, 5, 5, time.time())
    faults = []
    with next((home / DIRECTORY_NAME).iterdir()).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert asyncio.run(outbound.OutboundLimiter(home, faults.append).reserve(LOGIN, 1, 5))
    assert faults == [f"outbound_limit was not applied to {LOGIN}: the counter timed out"]


@pytest.mark.parametrize("flags", [("--outbound-limit", 0), ("--outbound-limit", 1, "--shadow")])
def test_limit_is_disabled_by_zero_and_shadow_mode(hop, flags):
    with Daemon("--relay", hop.address, *flags) as daemon:
        assert [send_submission(daemon, 2) for _ in range(2)] == ["250 2.0.0"] * 2
