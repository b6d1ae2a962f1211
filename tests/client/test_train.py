"""`train -` while a daemon is running on the same home."""

import gzip
import re

from tests.support.commands import run_mailfilter
from tests.support.daemon import Daemon
from tests.support.mail import make_message, make_sample
from tests.training.helpers import run_json


def test_only_single_uncompressed_messages_are_trained_through_daemon(trained_filter):
    raw = make_sample(900, spam=True)
    with Daemon() as daemon:
        outputs = [run_mailfilter("train", flag, "-", stdin=raw).stdout for flag in ("--spam", "--spam", "--ham")]
        assert [re.findall(rb"1 (\D+),", line) for line in outputs] == [[b"new"], [b"already known"], [b"relabelled"]]
        assert b"X-Mailfilter: ham" in run_mailfilter("filter", stdin=raw).stdout
        assert run_mailfilter(
            "train", "--spam", "-", stdin=gzip.compress(make_sample(901, spam=True))
        ).stdout.startswith(b"1 new")
        assert b"not mail" in run_mailfilter("train", "--spam", "-", stdin=b"hello: there", status=1).stderr
        assert daemon.log.count("taught=") == 3
    assert (run_json("status")["ham"], run_json("status")["spam"]) == (61, 61)
    assert run_mailfilter("forget", "--source", "-").stdout.startswith(b"2 forgotten")


def test_daemon_trains_only_if_variables_match_its_settings(trained_filter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "top.csv").write_text("example.com\n")
    daemon_variables = {"MAILFILTER_THRESHOLD": "6", "MAILFILTER_POPULAR_DOMAINS_FILE": tmp_path / "top.csv"}
    cases = [
        (daemon_variables, True),
        ({"MAILFILTER_THRESHOLD": "6.0", "MAILFILTER_SCORER": "default", "MAILFILTER_SUBJECT_PREFIX": ""}, True),
        ({"MAILFILTER_IMAP_PASSWORD_FILE": "password", "MAILFILTER_UNKNOWN": "1"}, True),
        ({"MAILFILTER_THRESHOLD": "7"}, False),
        ({"MAILFILTER_POPULAR_DOMAINS_FILE": "top.csv"}, False),
    ]
    with Daemon(env=daemon_variables) as daemon:
        for index, (variables, _) in enumerate(cases):
            raw = make_message(f"offer {index}", headers=f"Message-ID: <case{index}@example.org>\n")
            assert run_mailfilter("train", "--spam", "-", stdin=raw, env=variables).stdout.startswith(b"1 new")
        raw, variables = make_sample(910, spam=True), {"MAILFILTER_THRESHOLD": "high"}
        result = run_mailfilter("train", "--spam", "-", stdin=raw, env=variables, status=None)
        assert result.returncode
        assert b"threshold must be" in result.stderr
        daemon.stop()
    for index, (variables, expects_daemon) in enumerate(cases):
        assert (f"case{index}@example.org" in daemon.log) == expects_daemon, variables
