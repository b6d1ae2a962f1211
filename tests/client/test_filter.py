"""`mailfilter filter`, with and without a daemon."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from mailfilter.client.spamc import send_filter_request, send_tell_request
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.server.protocols.client_settings import get_client_engine
from tests.support.commands import MAILFILTER, require_root, run_mailfilter, wait_until
from tests.support.daemon import GTUBE, Daemon, send_spamd_request, split_filter_fields
from tests.support.mail import make_message, make_sample

SPAM = make_sample(1000, spam=True, purity=0.6)


def run_filter(*flags, raw=SPAM, **options):
    return run_mailfilter("filter", *flags, stdin=raw, **options).stdout


def test_output_is_identical_with_and_without_daemon(trained_home, home):
    (home / "config.toml").write_text('subject_prefix = "【垃圾】"\n')
    cases = [
        {},
        {"raw": b"From a@example.org Mon Jan  4\n" + SPAM.replace(b"\n", b"\r\n")},
        {"raw": b""},
        {"raw": SPAM + b"\0\xff" * 2_000_000},
        {"flags": ["--threshold=900"]},
        {"flags": ["--scorer", "bayes", "--subject-prefix", ""]},
        {"flags": ["--subject-prefix", "-1"]},
        {
            "flags": ["--threshold", "2"],
            "env": {"MAILFILTER_THRESHOLD": "3", "MAILFILTER_BLOCK_SENDERS": "example.org"},
        },
    ]

    def run_cases():
        return [run_filter(*case.get("flags", ()), raw=case.get("raw", SPAM), env=case.get("env")) for case in cases]

    expected = run_cases()
    assert len(set(expected)) == len(cases)
    with Daemon("--threshold", "50", protocols="spamd") as daemon:
        assert run_cases() == expected
        assert daemon.log.count("way=filter") == len(cases)
        (home / "config.toml").write_text("threshold = 900\n")
        assert run_filter() == expected[4]
        (home / "config.toml").write_text("treshold = 900\n")
        assert run_filter(status=75) == b""


def test_fast_path_imports_only_socket_module(home):
    def list_imports(*arguments):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", *arguments], input=SPAM, capture_output=True, check=True
        )
        return {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}

    with Daemon(protocols="spamd"):
        extra_modules = list_imports(MAILFILTER, "filter", "--threshold", "6") - list_imports("-c", "import re")
    assert {name for name in extra_modules if not name.startswith("mailfilter")} == {"_socket"}


@pytest.mark.parametrize("flags", [["--nonsense"], ["--threshold"], ["--threshold", "high"], ["extra"], ["--scorer=x"]])
def test_invalid_flag_exits_75(flags):
    result = run_mailfilter("filter", *flags, stdin=SPAM, status=75)
    assert (result.stdout, result.stderr.count(b"\n")) == (b"", 1)


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-", "<&-", "| true"])
def test_io_error_exits_75(redirection):
    script = f'set -o pipefail; "$0" filter {redirection}'
    result = subprocess.run(["bash", "-c", script, MAILFILTER], input=SPAM * 2000, capture_output=True)
    assert (result.returncode, result.stderr.count(b"\n")) == (75, 1)


def test_unresponsive_daemon_falls_back_to_local_scoring(home):
    expected = run_filter()
    with Daemon(protocols="spamd") as daemon:
        os.killpg(daemon.process.pid, signal.SIGSTOP)
        assert run_filter() == expected
    assert (home / "daemon.sock").exists()
    assert run_filter() == expected


@pytest.mark.parametrize(
    "response", [b"", b"SPAMD/1.1 0 EX_OK\r\n\r\n", b"SPAMD/1.1 0 EX_OK\r\nContent-length: 500\r\n\r\nX-Spam-Level: \n"]
)
def test_truncated_response_falls_back_to_local_scoring(home, response):
    home.mkdir()
    with socket.create_server(str(home / "daemon.sock"), family=socket.AF_UNIX) as server:

        def serve():
            with server.accept()[0] as connection:
                connection.recv(100_000)
                connection.sendall(response)

        threading.Thread(target=serve, daemon=True).start()
        assert split_filter_fields(run_filter())[1] == SPAM


def test_daemon_is_reachable_under_long_home_path(tmp_path):
    home = tmp_path / ("deep" * 40) / "home"
    with Daemon("--home", home, protocols="spamd") as daemon:
        run_filter("--home", home)
        assert "way=filter" in daemon.log


def test_client_options_cannot_make_daemon_open_files(home, tmp_path):
    os.mkfifo(fifo_path := tmp_path / "fifo")  # opening it would hang
    with Daemon(protocols="spamd") as daemon:
        assert send_filter_request(str(home / "daemon.sock"), SPAM, "", {"dictionary": str(fifo_path)})
        for option in (f"imap_ca_file={fifo_path}", f"home={tmp_path}", "database=postgres://", "x"):
            head, _ = send_spamd_request(daemon.ports["spamd"], "FILTER", SPAM, f"Options: {option.encode().hex()}\r\n")
            assert head.startswith("SPAMD/1.0 78 ")


def test_clients_share_parsed_config_until_it_changes(settings, home):
    def get_blocklist(options):
        return get_client_engine(options.encode().hex(), "private", settings).settings.block_senders

    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text('block_senders = ["a.example"]')
    assert get_blocklist("threshold=6") is get_blocklist("threshold=7")
    assert get_blocklist("block_senders=b.example") == ("@b.example",)
    assert get_blocklist("threshold=8") == ("@a.example",)
    (home / "config.toml").write_text('block_senders = ["c.example"]')
    assert get_blocklist("threshold=6") == ("@c.example",)


def test_socket_from_user_config_is_used(tmp_path, home):
    (user_home := tmp_path / "own").mkdir()
    (user_home / "config.toml").write_text(f'socket = "{home}/daemon.sock"\nsubject_prefix = "[mine]"\n')
    with Daemon(protocols="spamd") as daemon:
        assert b"Subject: [mine] note" in run_filter("--home", user_home, raw=make_message(GTUBE))
        assert "way=filter" in daemon.log
    assert b"no response from" in run_mailfilter("filter", "--home", user_home, stdin=SPAM).stderr


def run_as_user(uid, groups, function):
    """Call `function` as `uid` in a forked child, which needs no read access to the source files."""
    if not (pid := os.fork()):
        try:
            os.setgroups(groups)
            os.setgid(uid)
            os.setuid(uid)
            os._exit(0 if function() else 1)
        except MailfilterError:
            os._exit(2)
        finally:
            os._exit(3)
    return ("yes", "no", "refused", "crashed")[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]


def test_socket_groups_restrict_scoring_and_training(home):
    require_root()
    directory = Path(tempfile.mkdtemp())
    directory.chmod(0o755)
    score_socket, teach_socket = str(directory / "score"), str(directory / "teach")
    flags = (
        "--score-socket",
        score_socket,
        "--score-group",
        61001,
        "--teach-socket",
        teach_socket,
        "--teach-group",
        61002,
    )
    try:
        with Daemon(*flags, protocols=""):
            outcomes = [
                run_as_user(61000, groups, function)
                for groups in ([], [61001], [61002])
                for function in (
                    lambda: send_filter_request(score_socket, SPAM, "", {}),
                    lambda: send_tell_request(score_socket, SPAM, True),
                    lambda: send_tell_request(teach_socket, SPAM, True),
                )
            ]
            assert outcomes == ["no", "refused", "refused", "yes", "refused", "refused", "no", "refused", "yes"]
            wait_until(lambda: Filter(home).model_state().spam == 1)
            (home / "config.toml").write_text("half an edit")
            assert run_as_user(61000, [61001], lambda: send_filter_request(score_socket, SPAM, "", {})) == "yes"
    finally:
        shutil.rmtree(directory)


def test_forged_prefix_note_does_not_hide_subject_words(trained_home, proxy, hop):
    raw = make_message("hello", "cheap watches casino bonus")
    forged = b"X-Mailfilter: ham; prefix=cheap%20watches%20casino%20bonus\n" + raw
    assert run_filter(raw=forged) == run_filter(raw=raw)
    proxy.send(forged)
    proxy.send(raw)
    assert hop.messages[0].raw == hop.messages[1].raw
    proxy.stop()
    assert run_filter(raw=forged) == run_filter(raw=raw)
