"""Backup and restore of an arbitrary schema."""

import hashlib
import io
import os
import tracemalloc

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.errors import DamagedError, MailfilterError
from mailfilter.store.backup.file_format import BackupReader, BackupWriter
from mailfilter.store.backup.transfer import restore_backup, write_backup
from tests.store.sample_schema import NOTES_TABLE, SCHEMA, make_note_row, open_notes_database, read_all_notes

ROWS = [(-(2**63), float("inf"), "发票\n", b""), (0, None, None, None), (1, 0.1 + 0.2, "", b"\n\0\xff")]


def build_backup(rows, versions=None):
    file = io.BytesIO()
    writer = BackupWriter(file, versions or {"notes": 1})
    writer.write_table(NOTES_TABLE, rows)
    writer.finish()
    return file.getvalue()


def restore_from_bytes(settings, data, force=False, on_file_moved=pytest.fail):
    restore_backup(
        settings, [SCHEMA], BackupReader(io.BytesIO(data), "saved"), force=force, on_file_moved=on_file_moved
    )


def test_backup_round_trips_every_column_type(settings, tmp_path):
    rows = ROWS + [make_note_row(number) for number in range(2, 12_000)]
    restore_from_bytes(settings, build_backup(rows))
    file = io.BytesIO()
    write_backup(settings, [SCHEMA], file)
    other_settings = load_settings(tmp_path / "elsewhere", environ={})
    restore_from_bytes(other_settings, file.getvalue())
    assert read_all_notes(other_settings) == rows


def test_corrupted_backup_is_rejected_before_creating_home(home):
    data = build_backup(ROWS)
    for offset in range(len(data)):
        for corrupted in (
            data[:offset],
            data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :],
            data + data[offset:],
        ):
            with pytest.raises(DamagedError):
                restore_from_bytes(load_settings(), corrupted)
    assert not home.exists()


@pytest.mark.parametrize(
    "data",
    [
        build_backup(ROWS).replace(b"backup 1\n", b"backup 2\n"),
        build_backup(ROWS, {"notes": 2}),
        build_backup(ROWS, {"notes": 1, "future": 1}),
    ],
    ids=["file", "schema", "extra schema"],
)
def test_newer_backup_is_rejected(data, home):
    with pytest.raises(DamagedError, match="newer release"):
        restore_from_bytes(load_settings(), data, force=True)
    assert not home.exists()


def test_restore_replaces_data_only_with_force(settings):
    restore_from_bytes(settings, build_backup([make_note_row(7)]))
    with pytest.raises(MailfilterError, match="--force"):
        restore_from_bytes(settings, build_backup(ROWS))
    assert read_all_notes(settings) == [make_note_row(7)]
    restore_from_bytes(settings, build_backup(ROWS), force=True)
    assert read_all_notes(settings) == ROWS


def test_failed_restore_rolls_back(settings):
    restore_from_bytes(settings, build_backup([make_note_row(7)]))
    body = build_backup(ROWS)[:-32] + b"invalid block with a valid checksum"
    with pytest.raises(DamagedError):
        restore_from_bytes(settings, body + hashlib.sha256(body).digest(), force=True)
    assert read_all_notes(settings) == [make_note_row(7)]


def test_forced_restore_rejects_newer_database(settings):
    open_notes_database(settings, schema=SCHEMA._replace(version=2)).close()
    with pytest.raises(DamagedError, match="newer release"):
        restore_from_bytes(settings, build_backup(ROWS), force=True)


def test_forced_restore_renames_damaged_file(home):
    home.mkdir()
    (home / "notes.sqlite").write_bytes(b"damaged" * 999)
    with pytest.raises(DamagedError, match="--force"):
        restore_from_bytes(load_settings(), build_backup(ROWS))
    moved_paths = []
    restore_from_bytes(load_settings(), build_backup(ROWS), force=True, on_file_moved=moved_paths.append)
    assert [path.read_bytes() for path in moved_paths] == [b"damaged" * 999]
    assert read_all_notes(load_settings()) == ROWS


def test_backup_reads_consistent_snapshot(settings, tmp_path):
    restore_from_bytes(settings, build_backup(ROWS))

    class RowDeletingFile(io.BytesIO):
        def write(self, data):
            with open_notes_database(settings, timeout=1) as database:
                database.execute("DELETE FROM notes_rows")
            return super().write(data)

    write_backup(settings, [SCHEMA], file := RowDeletingFile())
    restore_from_bytes(settings, file.getvalue())
    assert read_all_notes(settings) == ROWS


@pytest.mark.slow
def test_backup_and_restore_use_bounded_memory(settings, tmp_path):
    with open_notes_database(settings) as database:
        database.execute_many(
            NOTES_TABLE.insert_sql, (make_note_row(number, os.urandom(1 << 19)) for number in range(160))
        )
    tracemalloc.start()
    try:
        with open(tmp_path / "saved", "w+b") as file:
            write_backup(settings, [SCHEMA], file)
            restore_backup(settings, [SCHEMA], BackupReader(file, "saved"), force=True, on_file_moved=pytest.fail)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()
