"""Mail is still scored when the model or ledger is missing, corrupt, locked, newer or inaccessible."""

import json
import os
import shutil
import sqlite3
import stat
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from mailfilter import Filter, MailfilterError
from mailfilter.app.status import get_status
from mailfilter.store.ledger.queries import open_existing_ledger, open_or_create_ledger
from mailfilter.store.model import model_file
from tests.support.commands import MAILFILTER, require_root, run_mailfilter, skip_missing_dependency
from tests.support.mail import make_sample
from tests.training.helpers import (
    can_classify_held_out_samples,
    execute_on_ledger,
    get_class_counts,
    query_ledger,
    read_home_files,
    run_json,
    score_held_out_samples,
)

SPAM = make_sample(900, spam=True)
NOBODY = 65534
CORRUPTIONS = {
    "missing": None,
    "empty": lambda data: b"",
    "header only": lambda data: data[:4096],
    "truncated": lambda data: data[:-1],
    "bit flip": lambda data: data[:9_000_000] + bytes([data[9_000_000] ^ 1]) + data[9_000_001:],
    "wrong format": lambda data: b"x" * 10_000,
    "newer": lambda data: data[:8] + b"\x63" + data[9:],
}


def corrupt_file(path, corruption):
    data = path.read_bytes()
    path.unlink()
    if CORRUPTIONS[corruption]:
        path.write_bytes(CORRUPTIONS[corruption](data))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_model_file_yields_unsure_until_sync(trained_filter, home, corruption):
    before = score_held_out_samples()
    corrupt_file(home / "model.bin", corruption)
    verdict = trained_filter.check(SPAM)
    assert verdict[:3] == (0, "unsure", "error")
    assert "model.bin" in verdict.detail and "mailfilter rebuild" in verdict.detail
    assert b"X-Mailfilter: unsure; reason=error" in run_mailfilter("filter", stdin=SPAM).stdout
    assert trained_filter.model_state().problem, "the delivery path must not rebuild"
    assert run_json("classify", "-", stdin=SPAM)["verdict"] == "spam"
    assert score_held_out_samples() == before


def test_truncating_mapped_model_file_does_not_crash_reader(trained_filter, home):
    assert trained_filter.check(SPAM).verdict == "spam"
    os.truncate(home / "model.bin", 5000)
    assert trained_filter.check(SPAM).reason == "error"


def test_sync_replaces_model_file_from_another_ledger(trained_filter, home, tmp_path):
    Filter(tmp_path / "other").learn(SPAM, spam=True)
    (tmp_path / "other" / "model.bin").replace(home / "model.bin")
    assert trained_filter.sync()
    assert get_class_counts() == (60, 60)


def test_empty_ledger_replaces_stale_model(database_setting, trained_home_template, home):
    home.mkdir()
    shutil.copy(trained_home_template / "model.bin", home)
    engine = Filter()
    with open_or_create_ledger(engine.settings, 10):
        pass
    assert [engine.sync(), engine.sync()] == [True, False]
    assert engine.check(SPAM).reason == "untrained"
    assert [advice.topic for advice in get_status(engine).advice] == ["untrained"]
    assert query_ledger("SELECT COUNT(*) FROM ledger_revisions") == [(0,)]
    engine.learn(SPAM, spam=True)
    assert query_ledger("SELECT number, snapshot FROM ledger_revisions") == [(1, 1)]


def update_revision_metadata(**changes):
    [(metadata,)] = query_ledger("SELECT facts FROM ledger_revisions")
    execute_on_ledger(
        "UPDATE ledger_revisions SET token = 'other', facts = ?", (json.dumps(json.loads(metadata) | changes),)
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda: execute_on_ledger("UPDATE ledger_revisions SET token = 'other', cells = ?", (b"rubbish",)),
        lambda: execute_on_ledger("UPDATE ledger_revisions SET token = 'other', facts = '{'"),
        lambda: execute_on_ledger("DELETE FROM ledger_revisions"),
        lambda: update_revision_metadata(features=0),
    ],
    ids=["cells", "facts", "none", "older"],
)
def test_unusable_revisions_trigger_refit(trained_filter, damage):
    damage()
    assert [trained_filter.sync(), trained_filter.sync()] == [True, False]
    assert get_class_counts() == (60, 60)
    assert can_classify_held_out_samples()


def test_unreadable_revision_from_newer_release_is_rejected(trained_filter):
    update_revision_metadata(features=99)
    execute_on_ledger("UPDATE ledger_revisions SET cells = ?", (b"a later form",))
    before = query_ledger("SELECT * FROM ledger_revisions")
    for arguments in (("rebuild",), ("train", "--spam", "-")):
        assert b"newer release" in run_mailfilter(*arguments, stdin=SPAM, status=1).stderr
    assert run_json("classify", "-", stdin=SPAM)["verdict"] == "spam"
    assert query_ledger("SELECT * FROM ledger_revisions") == before


@pytest.mark.parametrize("corruption", ["empty", "header only", "wrong format", "newer"])
def test_corrupt_ledger_is_reported_and_not_overwritten(trained_filter, home, corruption):
    if corruption == "newer":
        with closing(sqlite3.connect(home / "ledger.sqlite")) as ledger:
            ledger.execute("PRAGMA user_version = 99")
    else:
        corrupt_file(home / "ledger.sqlite", corruption)
    before = read_home_files(home)
    for arguments in (("rebuild",), ("train", "--spam", "-"), ("forget", "-")):
        [line] = run_mailfilter(*arguments, stdin=SPAM, status=1).stderr.splitlines()
        assert b"ledger.sqlite" in line and b"left untouched" in line
    result = run_mailfilter("classify", "-", stdin=SPAM)
    assert result.stdout.startswith(b"spam") and b"ledger.sqlite" in result.stderr
    status = run_json("status")
    assert (status["healthy"], status["ham"]) == (False, 60)
    assert {name: data for name, data in read_home_files(home).items() if name in before} == before


def test_missing_ledger_allows_scoring_and_status_advises_restore(trained_filter, home):
    (home / "ledger.sqlite").unlink()
    assert run_json("classify", "-", stdin=SPAM)["verdict"] == "spam"
    assert "mailfilter restore" in run_json("status")["advice"][0]
    assert b"no ledger" in run_mailfilter("rebuild", status=1).stderr
    assert can_classify_held_out_samples()


def test_locked_ledger_blocks_only_writers(trained_filter, home):
    with open_existing_ledger(trained_filter.settings, 10) as ledger, ledger.database.begin_write():
        (home / "model.bin").unlink()
        assert run_json("classify", "-", stdin=SPAM)["verdict"] == "spam"
        result = run_mailfilter("classify", "-", "--segmenter", "jieba", stdin=SPAM)
        assert result.stdout.startswith(b"spam") and b"locked" in result.stderr
        rebuild_process = subprocess.Popen([MAILFILTER, "rebuild"], stdout=subprocess.DEVNULL)
        assert run_json("status")["healthy"]
        assert rebuild_process.poll() is None
    assert rebuild_process.wait(60) == 0


def test_locked_model_file_fails_sync_temporarily(trained_filter, home):
    (home / "model.bin").unlink()
    with model_file.lock_mapped_files(home / "model.bin", 1), pytest.raises(MailfilterError, match="another process"):
        trained_filter.sync(0.05)
    assert trained_filter.sync()


def test_uncreatable_home_raises_mailfilter_error(database_setting, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MailfilterError, match="file/home"):
        Filter(tmp_path / "file" / "home").learn(SPAM, spam=True)


@pytest.fixture
def user_directory():
    """Yield a directory owned by an unprivileged user, who cannot access pytest's `tmp_path`."""
    require_root()
    try:
        subprocess.run([MAILFILTER, "--version"], user=NOBODY, group=NOBODY, extra_groups=[], cwd="/", check=True)
    except PermissionError, subprocess.CalledProcessError:
        skip_missing_dependency("a Python and a checkout that other users can run")
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, NOBODY, NOBODY)
        yield Path(directory)


def run_as_user(home, *arguments):
    command = [MAILFILTER, *arguments, "--home", home]
    result = subprocess.run(
        command, input=SPAM, capture_output=True, user=NOBODY, group=NOBODY, extra_groups=[], cwd="/"
    )
    assert b"Traceback" not in result.stderr
    return result


def test_home_created_by_root_is_private_to_parent_directory_owner(user_directory):
    home = user_directory / "share" / "mailfilter"
    run_mailfilter("train", "--ham", "-", "--home", home, "--segmenter", "jieba", stdin=make_sample(1, spam=False))
    assert {path.stat().st_uid for path in user_directory.rglob("*")} == {NOBODY}
    assert {stat.S_IMODE(path.stat().st_mode) for path in (home, *home.iterdir())} == {0o700, 0o600}
    assert run_as_user(home, "train", "--spam", "-").stdout.startswith(b"1 new")


def test_read_only_home_allows_scoring_and_rejects_training(trained_home_template, user_directory):
    home = shutil.copytree(trained_home_template, user_directory / "home")
    for path in (home, *home.iterdir()):
        path.chmod(0o555)
    before = read_home_files(home)
    assert run_as_user(home, "classify", "-").stdout.startswith(b"spam")
    assert b"X-Spam-Flag: YES" in run_as_user(home, "filter").stdout
    assert b"60 ham, 60 spam" in run_as_user(home, "status").stdout
    train_result = run_as_user(home, "train", "--spam", "-")
    assert (train_result.returncode, train_result.stderr.count(b"\n")) == (75, 1)
    assert b"must be able to write" in train_result.stderr
    assert read_home_files(home) == before


def test_home_owned_by_another_user_reports_ownership_error(trained_home_template, user_directory):
    home = shutil.copytree(trained_home_template, user_directory / "home")
    result = run_as_user(home, "classify", "-")
    assert result.stdout.startswith(b"unsure") and b"as the directory's owner" in result.stderr
