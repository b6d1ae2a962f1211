"""Data stored by a release opens intact in every later release.

Each fixture directory was written by the release that introduced its formats, and is never regenerated. It contains
the demo's training mail, learned with a site dictionary and with the first message forgotten; a correction; and two
quarantined messages. From 1.1.0 on, it also contains one user's preference and release.
"""

import json
import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from mailfilter import Filter
from mailfilter.demo.sample import load_held_out_mail, load_training_mail
from tests.support.commands import run_mailfilter

RELEASES = sorted(directory for directory in Path(__file__).parent.iterdir() if (directory / "expected.json").exists())
parametrize_releases = pytest.mark.parametrize("release", RELEASES, ids=lambda directory: directory.name)


def unpack_home(release, home, *names):
    home.mkdir()
    for name in names:
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_bytes(lzma.decompress((release / f"{name}.xz").read_bytes()))


def assert_data_intact(release, home):
    expected = json.loads((release / "expected.json").read_text())
    status = json.loads(run_mailfilter("status", "--json").stdout)
    assert [status["ham"], status["spam"]] == expected["counts"]

    engine = Filter(home)
    held_out_raws = [sample.raw for sample in load_held_out_mail()]
    assert [verdict.verdict for verdict in engine.check_many(held_out_raws)] == expected["verdicts"]
    assert expected["dictionary_word"] in engine.explain(f"\n{expected['dictionary_word']}".encode()).words

    quarantined = [json.loads(line) for line in run_mailfilter("quarantine", "list", "--json").stdout.splitlines()]
    assert [[entry[key] for key in ("id", "sender", "recipients")] for entry in quarantined] == expected["quarantine"]
    assert [
        run_mailfilter("quarantine", "show", "--raw", entry["id"]).stdout for entry in quarantined
    ] == held_out_raws[-2:]

    for raw, reason in expected.get("for_li", {}).items():
        assert engine.process(raw.encode(), "", ["li@example.org"]).decision.reason == reason

    first, second = load_training_mail()[:2]
    assert engine.learn(second.raw, spam=second.spam) == "known"
    assert engine.learn(first.raw, spam=first.spam) == "new"
    run_mailfilter("rebuild")
    assert [verdict.verdict for verdict in engine.check_many(held_out_raws)] == expected["verdicts"]


def test_release_fixtures_exist():
    assert RELEASES


@parametrize_releases
@pytest.mark.parametrize("model_files", [["model.bin"], []], ids=["with model file", "without model file"])
def test_released_home_opens_intact(release, home, model_files):
    unpack_home(release, home, *[file.stem for file in release.glob("*.sqlite.xz")], *model_files)
    assert_data_intact(release, home)


def test_home_migrated_by_previous_release_accepts_writes(home, tmp_path):
    """The fixture is the 1.0.0 home after 1.1.0 opened it. Its triggers call an SQL function by a stored name."""
    fixture = Path(__file__).with_name("1.0.0-migrated-by-1.1.0")
    unpack_home(fixture, home, *[file.stem for file in fixture.glob("*.xz")])
    assert_data_intact(fixture.with_name("1.0.0"), home)

    spam_count = json.loads(run_mailfilter("status", "--json").stdout)["spam"]
    message_path = tmp_path / "spam.eml"
    message_path.write_bytes(load_held_out_mail()[-1].raw)
    run_mailfilter("train", "--spam", message_path)
    run_mailfilter("quarantine", "delete", "91200355faf0")
    status = json.loads(run_mailfilter("status", "--json").stdout)
    assert (status["spam"], status["quarantine"]["count"]) == (spam_count + 1, 1)


@parametrize_releases
def test_released_backup_restores_intact(release, home, database_setting):
    run_mailfilter("restore", release / "backup")
    assert_data_intact(release, home)


@pytest.mark.parametrize("variant", ["home", "home with a damaged history", "backup", "backup into PostgreSQL"])
def test_version_1_releases_and_corrections_are_migrated(variant, home, request):
    """This fixture has a small ledger, one release, and a correction in each direction."""
    fixture = Path(__file__).with_name("1.0.0-overrides")
    if "PostgreSQL" in variant:
        request.getfixturevalue("postgres_url")
    if "backup" in variant:
        run_mailfilter("restore", fixture / "backup")
    else:
        unpack_home(fixture, home, "ledger.sqlite", "model.bin")
    if "damaged" in variant:
        with closing(sqlite3.connect(home / "ledger.sqlite")) as ledger, ledger:
            ledger.execute("UPDATE ledger_revisions SET cells = x'00'")
    run_mailfilter("rebuild")
    raws_by_name = {name: text.encode() for name, text in json.loads((fixture / "messages.json").read_text()).items()}
    engine = Filter()
    assert engine.check(raws_by_name["released"]).reason == "released"
    assert [engine.check(raws_by_name[label]).verdict for label in ("ham", "spam")] == ["ham", "spam"]
    engine.learn(raws_by_name["released"], spam=True)
    assert engine.check(raws_by_name["released"]).verdict == "spam"
