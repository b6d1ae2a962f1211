"""The journal and undo, with steps that change only files in a temporary directory."""

import glob
import os

import pytest

from mailfilter.errors import DamagedError, TemporaryError
from mailfilter.setup.execution import apply_steps, rollback_steps
from mailfilter.setup.journal import Journal
from mailfilter.setup.plan import Step
from mailfilter.setup.user_plan import DELIVERY_RULE
from tests.support.commands import run_mailfilter


@pytest.fixture
def journal_path(home):
    return home / "init.json"


def build_step(path, apply):
    return Step(DELIVERY_RULE, "Edit", apply, [glob.escape(str(path))], {"path": str(path)})


def test_killed_run_can_be_undone(tmp_path, journal_path):
    path = tmp_path / "rules [1]"
    path.write_text("own rule\n")

    def write_and_exit():
        path.write_text("# BEGIN mailfilter init\nrule\n# END mailfilter init\nown rule\n")
        os._exit(0)

    if not (pid := os.fork()):
        try:
            apply_steps([build_step(path, write_and_exit)], Journal(journal_path), print)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    rollback_steps(Journal(journal_path), print)
    assert path.read_text() == "own rule\n" and not journal_path.exists()


def test_failed_run_keeps_earlier_runs(tmp_path, journal_path):
    path = tmp_path / "rules"

    def build_append_step(text):
        return build_step(path, lambda: path.write_text((path.read_text() if path.exists() else "") + text) and None)

    apply_steps([build_append_step("first")], Journal(journal_path), print)
    with pytest.raises(IsADirectoryError):
        apply_steps([build_append_step("second"), build_step(path, tmp_path.read_text)], Journal(journal_path), print)
    assert path.read_text() == "first"
    rollback_steps(Journal(journal_path), print)
    assert not path.exists()


def test_concurrent_run_is_refused(journal_path):
    with Journal(journal_path).lock(), pytest.raises(TemporaryError, match="another"):
        rollback_steps(Journal(journal_path), print)


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "entries": [{}]}'])
def test_unreadable_journal_is_reported(home, journal_path, text):
    home.mkdir()
    journal_path.write_text(text)
    with pytest.raises(DamagedError, match=r"init\.json"):
        Journal(journal_path)


def test_doctor_reports_invalid_input(home):
    home.mkdir()
    (home / "config.toml").write_text("treshold = 7")
    assert b"did you mean threshold" in run_mailfilter("doctor", status=1).stdout
    assert b"not a mail address" in run_mailfilter("doctor", "--send", "a@b.example\nBcc: c", status=75).stderr
