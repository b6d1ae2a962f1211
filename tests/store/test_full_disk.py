"""The stores on a full tmpfs file system."""

import json
import os
import subprocess
import time
from contextlib import suppress

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.engine import Filter
from mailfilter.errors import TemporaryError
from mailfilter.store.db.database import open_database
from mailfilter.store.db.sqlite import SQLiteDatabase
from mailfilter.store.history import SCHEMA as HISTORY_SCHEMA
from mailfilter.store.history import History, HistoryEntry
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.schema import SCHEMA_V1
from tests.store.hosts import Host
from tests.support.commands import require_program, require_root, run_mailfilter
from tests.support.mail import make_message

MB = 1 << 20


@pytest.fixture
def small_disk(home):
    require_root()
    home.mkdir()
    if subprocess.run([require_program("mount"), "-t", "tmpfs", "-o", "size=20m", "none", home]).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    yield home
    subprocess.run([require_program("umount"), "--lazy", home], check=True)  # this process may have mapped a file


@pytest.fixture
def quarantined_ids(small_disk):
    """The message ids of a quarantine that has filled its disk. The first message takes a fifth of the disk."""
    quarantine, ids = Quarantine(load_settings()), []
    with pytest.raises(TemporaryError, match="disk is full"):
        for size in [4 * MB] + [200_000] * 200:
            raw = make_message(f"number {len(ids)}\n" + "0123456789\n" * (size // 11))
            ids.append(quarantine.add(raw, b"", [b"ann@example.org"], score=9, subject="offer"))
    fill_disk(small_disk)
    return ids


def fill_disk(directory):
    with suppress(OSError), open(directory / "other", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_delete_and_expire_reclaim_space_on_full_disk(quarantined_ids, home):
    host, database_path = Host(home), home / "quarantine.sqlite"
    assert [entry["id"] for entry in host.list_quarantined()] == quarantined_ids
    size = database_path.stat().st_size
    fill_disk(home)
    host.run("quarantine", "delete", quarantined_ids[0])
    assert database_path.stat().st_size < size - 3.9 * MB
    fill_disk(home)
    host.run("quarantine", "expire", "--older-than", "0s")
    assert database_path.stat().st_size < MB / 8
    assert b"0123456789" not in database_path.read_bytes()
    Quarantine(load_settings()).add(bytes(4 * MB), b"", [b"ann@example.org"], score=9, subject="offer")


def test_release_delivers_on_full_disk(quarantined_ids, home, tmp_path):
    host = Host(home)
    for id in quarantined_ids[-1], quarantined_ids[0]:
        fill_disk(home)
        host.run("quarantine", "release", id, "--relay", f"maildir:{tmp_path}/Maildir")
    assert len(os.listdir(tmp_path / "Maildir/new")) == 2
    assert [entry["id"] for entry in host.list_quarantined()] == quarantined_ids[1:-1]


def test_expire_frees_space_when_disk_is_too_full_to_migrate(small_disk):
    entries_table, mail_table, totals_table = SCHEMA_V1.tables
    with open_database(load_settings(), SCHEMA_V1, create=True, timeout=5) as database:
        rows = [
            (f"{index:012x}", float(index), b"", b"ann@example.org", "offer" * 50, 9.0, 5000, 0.0)
            for index in range(1000)
        ]
        database.execute_many(entries_table.insert_sql, rows)
        database.execute_many(mail_table.insert_sql, [(id, bytes(5000)) for id, *_ in rows])
        database.execute(totals_table.insert_sql, (1, 1000, 5_000_000, 0))
    fill_disk(small_disk)
    os.truncate(small_disk / "other", (small_disk / "other").stat().st_size - MB // 4)  # as release 1.0.0 left it
    quarantine = Quarantine(load_settings())
    with pytest.raises(TemporaryError, match="quarantine expire"):
        quarantine.get_summary()
    assert quarantine.expire(900) == (900, 4_500_000)
    assert [entry.received_at for entry in quarantine.iter_messages()] == list(range(900, 1000))


def test_history_report_and_backup_work_on_full_disk(small_disk, tmp_path):
    settings, raw = load_settings(), make_message()
    entry = HistoryEntry(time.time(), b"a@x", [b"b@x"], "a@x", "", "offer", 9.0, "spam", "model", (), "tag", "", "")
    with open_database(settings, HISTORY_SCHEMA, create=True, timeout=5), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            SQLiteDatabase, "has_free_space", lambda *_: True
        )  # the history keeps more free than this disk has
        History(settings).add([entry])
    Quarantine(settings).add(raw, b"", [b"ann@example.org"], score=9, subject="offer")
    Filter().submit(raw, spam=True)
    fill_disk(small_disk)
    assert json.loads(run_mailfilter("history", "--json").stdout)["subject"] == "offer"
    assert json.loads(run_mailfilter("report", "--json").stdout)["total"]["caught"] == 1
    run_mailfilter("backup", tmp_path / "backup")
    assert f"{small_disk}: the disk is full".encode() in run_mailfilter("status").stdout
    with pytest.raises(TemporaryError, match="disk is full"):
        Filter().submit(raw, spam=False)
    restored = run_mailfilter("restore", tmp_path / "backup", "--home", tmp_path / "restored")
    assert b"0 ham" in restored.stdout and b"1 spam" in restored.stdout
    assert Quarantine(load_settings(tmp_path / "restored")).get_summary().message_count == 1
