import socket
import subprocess
import zlib

import pytest

from mailfilter.client.spamc import send_tell_request
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.store.daemon_lock import is_daemon_running
from tests.support.commands import require_program, wait_until
from tests.support.daemon import GTUBE, Daemon, connect, send_spamd_request, split_filter_fields
from tests.support.mail import make_message

SPAM_RESPONSE_HEADER = "SPAMD/1.1 0 EX_OK\r\nSpam: True ; 1000.0 / 5.0"


@pytest.fixture
def port():
    with Daemon("--max-size", "1MB", protocols="spamd") as daemon:
        yield daemon.ports["spamd"]


def send_raw_request(port, request):
    with connect(port) as connection, connection.makefile("rb") as response:
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        return response.read()


def test_verbs_return_expected_responses(port, ham, spam):
    assert send_raw_request(port, b"PING SPAMC/1.5\r\n\r\n") == b"SPAMD/1.5 0 PONG\r\n"
    assert send_raw_request(port, b"SKIP SPAMC/1.5\r\n\r\n") == b""
    assert send_spamd_request(port, "CHECK", spam) == (SPAM_RESPONSE_HEADER, b"")
    assert send_spamd_request(port, "CHECK", zlib.compress(spam), "Compress: zlib\r\n") == (SPAM_RESPONSE_HEADER, b"")
    assert send_spamd_request(port, "CHECK", ham)[0].endswith("Spam: False ; 0.0 / 5.0")
    assert send_spamd_request(port, "SYMBOLS", spam) == (f"{SPAM_RESPONSE_HEADER}\r\nContent-length: 5", b"GTUBE")
    assert send_spamd_request(port, "REPORT_IFSPAM", ham)[1] == b""
    assert send_spamd_request(port, "REPORT_IFSPAM", spam) == send_spamd_request(port, "REPORT", spam)
    head, body = send_spamd_request(port, "PROCESS", b"X-Spam-Flag: NO\r\n" + spam)
    assert (head, split_filter_fields(body)[1]) == (f"{SPAM_RESPONSE_HEADER}\r\nContent-length: {len(body)}", spam)


def test_exim_and_haraka_request_formats_are_supported(port, spam):
    head, report = send_spamd_request(
        port, "REPORT", b"From MAILER-DAEMON Mon Jan  4\n" + spam, "User: nobody\r\n", "1.2"
    )
    assert head == SPAM_RESPONSE_HEADER
    assert b"(1000.0 points, 5.0 required)" in report
    header = send_raw_request(port, b"HEADERS SPAMC/1.4\r\nUser: default\r\n\r\n" + spam).partition(b"\r\n\r\n")[2]
    assert split_filter_fields(header)[1] == spam[: spam.index(b"\r\n\r\n") + 4]


def test_invalid_requests_are_refused(port):
    check = b"CHECK SPAMC/1.5\r\n"
    bomb = zlib.compress(b"x" * 50_000_000)
    requests = {
        b"GET / HTTP/1.0\r\n\r\n": 76,
        b"x" * 3_000_000: 76,
        check + b"A: b\r\n" * 100_000: 76,
        check + b"Content-length: -1\r\n\r\n": 76,
        check + b"Content-length: 10\r\n\r\nshort": 76,
        check + b"Compress: zlib\r\n\r\nplain": 76,
        check + b"Content-length: 5000000\r\n\r\n" + b"x" * 5_000_000: 65,
        check + b"\r\n" + b"x" * 5_000_000: 65,
        check + b"Compress: zlib\r\n\r\n" + bomb: 65,
    }
    assert [int(send_raw_request(port, request).split()[1]) for request in requests] == list(requests.values())


def test_tell_is_disabled_over_tcp_and_enabled_on_private_socket(port, home, ham):
    tell_fields = "Message-class: spam\r\nSet: local\r\n"
    assert send_spamd_request(port, "TELL", ham, tell_fields)[0].startswith("SPAMD/1.0 77 ")
    assert [send_tell_request(home / "daemon.sock", ham, spam=True) for _ in range(2)] == ["new", "known"]
    wait_until(lambda: Filter(home).model_state().spam == 1)
    response = send_spamd_request(
        home / "daemon.sock", "TELL", ham, "Message-class: Ham\r\nSet: local\r\nOrigin: -\r\n"
    )
    assert response[0].endswith("DidSet: local\r\nOutcome: relabelled")
    assert send_spamd_request(home / "daemon.sock", "TELL", ham, "Remove: local\r\n")[0].endswith("DidRemove: local")
    assert send_spamd_request(home / "daemon.sock", "TELL", ham, "Set: local\r\n")[0].startswith("SPAMD/1.0 64 ")
    with pytest.raises(MailfilterError, match="empty"):
        send_tell_request(home / "daemon.sock", b"\n", spam=True)
    assert is_daemon_running(home)


def test_tell_without_daemon_raises_temporary_error(home, ham):
    assert not is_daemon_running(home)
    with pytest.raises(TemporaryError, match="no response from"):
        send_tell_request(home / "daemon.sock", ham, spam=True)


def test_real_spamc_scores_and_trains():
    raw = b"From a@example.org Mon Jan  4 10:00:00 2027\n" + make_message(GTUBE)

    with Daemon("--spamd-teach", protocols="spamd") as daemon:

        def run_spamc(*flags):
            command = [require_program("spamc"), "-F", "/dev/null", "-x", "-d", "127.0.0.1"]
            command += ["-p", str(daemon.ports["spamd"]), *flags]
            result = subprocess.run(command, input=raw, capture_output=True, timeout=30)
            return result.returncode, result.stdout

        assert run_spamc("-c") == (1, b"1000.0/5.0\n")
        assert run_spamc("-y") == (0, b"GTUBE")
        assert run_spamc("-K")[0] == 0
        assert b"points" in run_spamc("-R")[1]
        assert run_spamc() == run_spamc("--headers")
        first_line, _, rest = run_spamc()[1].partition(b"\n")
        assert first_line + b"\n" + split_filter_fields(rest)[1] == raw
        outputs = [run_spamc("-L", action)[1].strip() for action in ("spam", "spam", "forget")]
        assert [b"successfully" in output for output in outputs] == [True, False, True]


def test_real_spamc_fails_when_training_is_refused(ham):
    with Daemon(protocols="spamd") as daemon:
        command = [require_program("spamc"), "-F", "/dev/null", "-d", "127.0.0.1"]
        command += ["-p", str(daemon.ports["spamd"]), "-L", "spam"]
        result = subprocess.run(command, input=ham, capture_output=True, timeout=30)
        assert (result.returncode != 0, result.stdout) == (True, b"")
        daemon.wait_for_log_line("refused TELL")
