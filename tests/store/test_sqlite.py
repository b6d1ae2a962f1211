"""SQLite files are private and durable, and are not modified once they are damaged."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.errors import DamagedError, TemporaryError
from tests.store.sample_schema import NOTES_TABLE, SCHEMA, make_note_row, open_notes_database, read_all_notes
from tests.support.commands import require_root


def read_home_files(home):
    """Return the contents of the files in `home` by name, except the -shm index, which SQLite rebuilds."""
    return {path.name: path.read_bytes() for path in home.iterdir() if not path.name.endswith("-shm")}


def run_killed_writer(version=1):
    """Run a writer that is killed, leaving one commit in the WAL followed by an unfinished transaction."""
    script = f"""if True:
        import os
        from mailfilter.config.loading import load_settings
        from tests.store.sample_schema import *
        database = open_notes_database(load_settings(), schema=SCHEMA._replace(version={version}))
        database.execute(NOTES_TABLE.insert_sql, make_note_row(1))
        with database.begin_write():
            database.execute(NOTES_TABLE.insert_sql, make_note_row(2))
            os.kill(os.getpid(), 9)
    """
    root = os.path.join(os.path.dirname(__file__), "../..")
    assert subprocess.run([sys.executable, "-c", script], cwd=root).returncode == -9


def test_files_are_private_and_commits_are_synced(home):
    with open_notes_database(load_settings()) as database:
        database.execute(NOTES_TABLE.insert_sql, make_note_row(1))
        assert database.query("PRAGMA journal_mode") + database.query("PRAGMA synchronous") == [("wal",), (2,)]
        modes = {path.name: path.stat().st_mode & 0o777 for path in home.iterdir()}
    assert modes == {"notes.sqlite": 0o600, "notes.sqlite-wal": 0o600, "notes.sqlite-shm": 0o600}


def test_files_created_by_root_belong_to_home_owner(home):
    require_root()
    home.mkdir()
    os.chown(home, 65534, 65534)
    run_killed_writer()
    assert [(path.stat().st_uid, path.stat().st_gid) for path in home.iterdir()] == [(65534, 65534)] * 3


def test_killed_writer_persists_only_committed_rows():
    run_killed_writer()
    assert read_all_notes(load_settings()) == [make_note_row(1)]


@pytest.mark.parametrize(
    "corrupt_data",
    [
        lambda data: b"",
        lambda data: data[:1],
        lambda data: b"not a database\n" * 1000,
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + b"\xa5" * (len(data) - 8192),
        lambda data: data.replace(b"CREATE TABLE", b"CREA\xff\xfe TABLE"),
    ],
    ids=["empty", "one byte", "other bytes", "truncated", "overwritten pages", "garbled definition"],
)
def test_damaged_file_is_rejected_and_unmodified(home, corrupt_data):
    with open_notes_database(load_settings()) as database:
        database.execute_many(NOTES_TABLE.insert_sql, map(make_note_row, range(5000)))
    path = home / "notes.sqlite"
    path.write_bytes(corrupt_data(path.read_bytes()))
    original_files = read_home_files(home)
    with (
        pytest.raises(DamagedError, match=r"notes\.sqlite is damaged.*restore"),
        open_notes_database(load_settings()) as database,
    ):
        database.execute(NOTES_TABLE.insert_sql, make_note_row(-1))
    assert read_home_files(home) == original_files


def test_foreign_database_is_rejected_and_unmodified(home):
    home.mkdir()
    with closing(sqlite3.connect(home / "notes.sqlite")) as foreign_database:
        foreign_database.execute("CREATE TABLE theirs (x)")
    original_files = read_home_files(home)
    with pytest.raises(DamagedError, match="not mailfilter's"):
        open_notes_database(load_settings())
    assert read_home_files(home) == original_files


def test_wal_of_newer_database_is_not_checkpointed(home):
    run_killed_writer(version=2)
    original_files = read_home_files(home)
    assert original_files["notes.sqlite-wal"]
    with pytest.raises(DamagedError, match="newer release"):
        open_notes_database(load_settings())
    assert read_home_files(home) == original_files


def test_wal_of_deleted_database_is_not_replayed(home):
    run_killed_writer()
    (home / "notes.sqlite").unlink()
    assert read_all_notes(load_settings()) == []


def test_purge_erases_deleted_text_and_reclaims_space(home):
    with open_notes_database(load_settings()) as other_database, open_notes_database(load_settings()) as database:
        database.execute_many(
            NOTES_TABLE.insert_sql,
            [make_note_row(1, b"private words " * 100_000), make_note_row(2, b"private words"), make_note_row(3)],
        )
        database.execute("DELETE FROM notes_rows WHERE id < 3")
        database.purge_deleted_data()
        assert other_database.query("SELECT id FROM notes_rows") == [(3,)]
        stored_bytes = b"".join(read_home_files(home).values())
    assert b"private words" not in stored_bytes
    assert len(stored_bytes) < 100_000


def test_home_path_may_contain_special_characters(tmp_path):
    home = tmp_path / os.fsdecode(b"a b?c#d%41\xff")
    with open_notes_database(load_settings(home)) as database:
        database.execute(NOTES_TABLE.insert_sql, make_note_row(1))
    assert os.listdir(home) == [f"{SCHEMA.name}.sqlite"]


def test_uncreatable_home_raises_temporary_error(home):
    shutil.copy(__file__, home)
    with pytest.raises(TemporaryError, match="cannot open"):
        open_notes_database(load_settings())
