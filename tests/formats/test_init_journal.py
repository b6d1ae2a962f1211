"""What `init` of release 1.2.0 changed can be undone from its journal.

That release wrote the fixture by applying one user's plan and a settings step. The user's directory is stored as
/home/li, which each test replaces.
"""

import json
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from mailfilter.setup import user_plan
from mailfilter.setup.execution import rollback_steps
from mailfilter.setup.journal import Journal
from tests.formats.test_released_formats import unpack_home


@pytest.mark.parametrize("later_edit", ["", "# added later\n"])
def test_journal_is_undone(home, tmp_path, monkeypatch, later_edit):
    unpack_home(Path(__file__).with_name("1.2.0-init"), home, "init.json")
    journal_path = home / user_plan.JOURNAL_NAME
    journal_path.write_text(journal_path.read_text().replace("/home/li", str(tmp_path)))
    (tmp_path / "filter").mkdir()
    for entry in json.loads(journal_path.read_text())["entries"]:
        for path, (mode, _, _, content) in entry["after"].items():
            Path(path).write_bytes((content + later_edit).encode("latin-1"))
            Path(path).chmod(mode)
    crontabs = ["# BEGIN mailfilter init\n17 3 * * * mailfilter train\n# END mailfilter init\n@daily own-job\n"]

    def run_crontab(*command, stdin=None, check=True):
        crontabs.append(stdin or crontabs[-1])
        return CompletedProcess(command, 0, crontabs[-1], "")

    monkeypatch.setattr(user_plan, "run_program", run_crontab)
    journal = Journal(journal_path)
    assert [entry.component for entry in journal.entries] == ["delivery rule", "crontab", "settings"]
    rollback_steps(journal, print)
    assert (tmp_path / ".procmailrc").read_text() == f"# 我的规则\nLOGFILE=procmail.log\n{later_edit}"
    assert (tmp_path / "filter/config.toml").read_text() == f"threshold = 2 # own\n{later_edit}"
    assert (crontabs[-1], journal_path.exists()) == ("@daily own-job\n", False)
