"""`mailfilter classify`, with a daemon that scores small runs for it."""

import asyncio
import json
import os
import signal
from types import SimpleNamespace

import pytest

from mailfilter import Filter
from mailfilter.client import classify, spamc
from mailfilter.concurrency.progress import ProgressBar
from mailfilter.config.loading import compute_settings_digest, load_settings
from mailfilter.errors import MailfilterError
from mailfilter.server.crashes import CrashMarkers
from mailfilter.server.protocols.classify_request import handle_classify_request
from mailfilter.server.scoring import ScoringScheduler
from mailfilter.training.ingest.tasks import create_tasks
from tests.support.commands import run_mailfilter
from tests.support.daemon import Daemon, connect, send_spamd_request
from tests.support.mail import make_message, make_sample, write_samples

CONFIG = """
protected_names = ["Wei Li <boss@example.net>"]
block_senders = ["blocked.example"]
[[rules]]
name = "lenient"
recipient = "b@example.net"
subject = "/./"
points = -2
"""


@pytest.fixture(autouse=True)
def extend_timeout(monkeypatch):
    """Keep a loaded machine from causing a fallback to local scoring."""
    monkeypatch.setattr(spamc, "CLASSIFY_TIMEOUT", 60)


@pytest.fixture
def mail_directory(tmp_path):
    directory = write_samples(tmp_path / "mail", range(1000, 1040), spam=True)
    (directory / "blocked.eml").write_bytes(b"From: a@blocked.example\nSubject: \xe4\xbd\xa0\n\nhello\n")
    (directory / "boss.eml").write_bytes(b"From: Wei Li <a@else.example>\nSubject: hello\n\nhello\n")
    return directory


def request_results(path, **flags):
    """Return the daemon's results, and the number of messages that are left to the command."""
    settings = load_settings(flags=flags)
    tasks = create_tasks([str(path)], settings, ProgressBar("", enabled=False))
    results, local_tasks = classify.classify_through_daemon(settings, flags, "", tasks)
    return results, sum(map(len, local_tasks or ()))


def test_output_is_identical_with_and_without_daemon(trained_filter, home, mail_directory):
    (home / "config.toml").write_text(CONFIG)
    cases = [(), ("--json",), ("--json", "--for", "b@example.net"), ("--json", "--scorer=bayes", "--threshold=9")]

    def run_cases():
        return [run_mailfilter("classify", *flags, mail_directory).stdout for flags in cases]

    expected = run_cases()
    assert len(set(expected)) == len(cases)
    with Daemon("--threshold=900", protocols="spamd") as daemon:
        assert run_cases() == expected
        results, local_count = request_results(mail_directory)
        assert "way=" not in daemon.log
    assert local_count == 0
    assert [result.score for result in results] == [json.loads(line)["score"] for line in expected[1].splitlines()]


def test_command_scores_whole_run_if_daemon_cannot(trained_filter, home, mail_directory, monkeypatch):
    with Daemon(protocols="spamd") as daemon:
        assert request_results(mail_directory)[1] == 0
        for name, limit in ("MAX_MESSAGE_COUNT", 41), ("MAX_TOTAL_SIZE", 1000):
            with monkeypatch.context() as patch:
                patch.setattr(classify, name, limit)
                assert request_results(mail_directory) == ([], 42)
        with monkeypatch.context() as patch:
            patch.setenv("MAILFILTER_SPAM_ACTION", "quarantine")  # a setting that the request does not carry
            assert request_results(mail_directory) == ([], 42)
        (mail_directory / "binary").write_bytes(b"\0\1\2" * 100)
        result = run_mailfilter("classify", mail_directory, status=None)
        assert (len(result.stdout.splitlines()), b"binary" in result.stderr) == (42, True)
        (mail_directory / "binary").unlink()
        daemon.kill()
    assert (home / "daemon.sock").exists()
    assert request_results(mail_directory) == ([], 42)


def test_stopped_daemon_times_out(trained_filter, mail_directory, monkeypatch):
    monkeypatch.setattr(spamc, "CLASSIFY_TIMEOUT", 0.2)
    with Daemon(protocols="spamd") as daemon:
        os.killpg(daemon.process.pid, signal.SIGSTOP)
        assert request_results(mail_directory) == ([], 42)


def test_daemon_refuses_invalid_request_and_other_listeners(trained_filter, home):
    raw = make_sample(1000, spam=True)
    with Daemon(protocols="spamd") as daemon:
        status = send_spamd_request(daemon.ports["spamd"], "CLASSIFY", raw, f"Sizes: {len(raw)}\r\n")[0]
        assert status.startswith(f"SPAMD/1.0 {os.EX_NOPERM} ")
        for sizes in "", "1 2", f"{len(raw) + 1}", f"-1 {len(raw) + 1}":
            assert "Sizes must" in send_spamd_request(home / "daemon.sock", "CLASSIFY", raw, f"Sizes: {sizes}\r\n")[0]


def send_request_in_process(raw):
    """Call the daemon's handler for `raw`, without the process that would synchronize the home concurrently."""

    async def send_request():
        service = SimpleNamespace(settings=load_settings(), scheduler=ScoringScheduler(CrashMarkers(), pytest.fail))
        fields = {"sizes": str(len(raw)), "settings": compute_settings_digest(service.settings)}
        return json.loads(await handle_classify_request(service, fields, raw))

    return asyncio.run(send_request())


@pytest.mark.parametrize("change", ["pending example", "outdated model file", "dictionary", "popular domains"])
def test_daemon_declines_until_home_is_synchronized(trained_filter, home, tmp_path, change):
    raw, list_path = make_sample(1000, spam=True), tmp_path / "list.txt"
    if change == "pending example":
        trained_filter.submit(make_sample(1001, spam=True), spam=True)
    elif change == "outdated model file":
        model_content = (home / "model.bin").read_bytes()
        trained_filter.learn(make_sample(1001, spam=True), spam=True)
        (home / "old.bin").write_bytes(model_content)
        (home / "old.bin").replace(home / "model.bin")
    else:
        name, line = ("dictionary", "蓝鲸易购") if change == "dictionary" else ("popular_domains_file", "a.example")
        list_path.write_text(line)
        (home / "config.toml").write_text(f'{name} = "{list_path}"')
    with pytest.raises(MailfilterError, match="not synchronized"):
        send_request_in_process(raw)
    Filter().sync()
    assert send_request_in_process(raw)[0][0] == Filter().decide(raw).score


def test_missing_ledger_is_reported_with_daemon(trained_filter, home, mail_directory):
    for path in home.glob("ledger.sqlite*"):
        path.unlink()
    expected = run_mailfilter("classify", mail_directory)
    assert b"the ledger is missing" in expected.stderr
    with Daemon(protocols="spamd"):
        result = run_mailfilter("classify", mail_directory)
    assert (result.stdout, result.stderr) == (expected.stdout, expected.stderr)


def test_command_with_shared_database_scores_run_itself(postgres_url, home, mail_directory):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(f'database = "{postgres_url}"')
    with Daemon(protocols="spamd"):
        assert request_results(mail_directory) == ([], 42)


def test_recipient_with_white_space_is_not_altered(trained_filter, home, mail_directory):
    (home / "config.toml").write_text(CONFIG)
    arguments = "classify", "--json", "--for", "b @example.net", mail_directory
    expected = run_mailfilter(*arguments).stdout
    with Daemon(protocols="spamd"):
        assert run_mailfilter(*arguments).stdout == expected


def test_request_does_not_take_memory_from_arriving_mail(trained_filter, home):
    raw = make_message("see you\n" * 100_000)
    with Daemon("--max-size=1M", "--memory-limit=4M", protocols="spamd") as daemon:
        with connect(home / "daemon.sock") as connection:
            header = f"CLASSIFY SPAMC/1.5\r\nSizes: {len(raw)}\r\nContent-length: {len(raw)}\r\n\r\n"
            connection.sendall(header.encode() + raw[:-1])
            assert "EX_OK" in send_spamd_request(daemon.ports["spamd"], "CHECK", raw)[0]
        assert "memory_limit is reached" not in daemon.log


def test_request_above_max_size_is_not_logged_as_refused_mail(trained_filter, mail_directory):
    (mail_directory / "large.eml").write_bytes(make_message("see you\n" * 200_000))
    with Daemon("--max-size=1M", protocols="spamd") as daemon:
        assert request_results(mail_directory) == ([], 43)
        assert daemon.stop() == 0
        assert "exceeds max_size" not in daemon.log
