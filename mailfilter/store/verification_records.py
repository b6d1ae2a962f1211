"""Keeps the verification results that delivery found, so that training needs no DNS and trusts no header field.

The file is a hash table of fixed size, in which a full bucket replaces its oldest record. Delivery uses no lock or
database, so that it cannot be delayed. With a shared `database`, it also appends each record to an outbox file, which
`replicate_records` uploads. Only that function raises: elsewhere, a record that cannot be written or read is absent.
"""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from mailfilter.config.settings import Settings
from mailfilter.store.db.schema import Schema, Table
from mailfilter.store.files import create_private_file, make_home, translate_os_errors

# The number is the format's version.
FILE_NAME = "verification-1.bin"
_OUTBOX_NAME, _UPLOAD_NAME = "verification-1.outbox", "verification-1.upload"
KEY_SIZE = 11

# The key, the flags, and the Unix time of the write.
_RECORD = struct.Struct(f"<{KEY_SIZE}sBI")
_BUCKET_SIZE = 16 * _RECORD.size
_TABLE_SIZE = 16 << 20
# The `number` of the last batch applied follows the table.
_BATCH_NUMBER_SIZE = 8

# `number` is the total size of `records` in this and all earlier batches.
_BATCHES_TABLE = Table("verification_batches", {"number": "int", "records": "blob"}, primary_key=("number",))
SCHEMA = Schema("verification", 1, (_BATCHES_TABLE,))


def has_records(home: Path) -> bool:
    return os.path.exists(f"{home}/{FILE_NAME}")


def read_flags(home: Path, key: bytes) -> int | None:
    """Return the flags that were stored for `key`, a hash of KEY_SIZE bytes, or None."""
    with suppress(OSError), open(home / FILE_NAME, "rb", buffering=0) as file:
        return next((flags for stored_key, flags, _ in _read_bucket(file, key) if stored_key == key), None)
    return None


def add_flags(settings: Settings, key: bytes, flags: int) -> None:
    """Set the bits of `flags`, which fits in a byte, in the record of `key`."""
    record = key, flags, int(time.time())
    with suppress(OSError):
        with _open_or_create_file(settings.home / FILE_NAME) as file:
            _merge_record(file, *record)
        if settings.database:
            with _open_or_create_file(settings.home / _OUTBOX_NAME, os.O_APPEND) as outbox:
                if os.fstat(outbox.fileno()).st_size < _TABLE_SIZE:
                    outbox.write(_RECORD.pack(*record))


def replicate_records(settings: Settings, timeout: float) -> None:
    """Exchange new records with the other hosts, if they share a database. Raises MailfilterError."""
    if not (settings.database and settings.dns_resolver):
        return
    from mailfilter.store.db.database import open_database

    outbox_path, upload_path = settings.home / _OUTBOX_NAME, settings.home / _UPLOAD_NAME
    latest_number_sql = "SELECT COALESCE(MAX(number), 0) FROM verification_batches"
    with (
        open_database(settings, SCHEMA, create=True, timeout=timeout) as database,
        translate_os_errors("update", settings.home / FILE_NAME),
    ):
        if outbox_path.exists():
            with suppress(FileNotFoundError), database.begin_write():  # another process may have uploaded it
                outbox_path.rename(upload_path)  # delivery then starts a new outbox
                records = upload_path.read_bytes()
                if records := records[: len(records) - len(records) % _RECORD.size]:
                    number = database.query(latest_number_sql)[0][0] + len(records)
                    database.execute(_BATCHES_TABLE.insert_sql, (number, records))
                    database.execute("DELETE FROM verification_batches WHERE number < ?", (number - _TABLE_SIZE,))
                upload_path.unlink()
        with _open_or_create_file(settings.home / FILE_NAME) as file:
            applied_number = int.from_bytes(os.pread(file.fileno(), _BATCH_NUMBER_SIZE, _TABLE_SIZE))
            if (latest_number := database.query(latest_number_sql)[0][0]) == applied_number:
                return
            # If the database was replaced, its numbers have restarted, and every batch is new.
            sql = "SELECT number, records FROM verification_batches WHERE number > ? ORDER BY number"
            for number, records in database.query(sql, (applied_number if applied_number < latest_number else 0,)):
                for record in _RECORD.iter_unpack(records):
                    _merge_record(file, *record)
                os.pwrite(file.fileno(), number.to_bytes(_BATCH_NUMBER_SIZE), _TABLE_SIZE)


def _open_or_create_file(path: Path, extra_flags: int = 0) -> BinaryIO:
    if not os.path.exists(path):
        make_home(path.parent)
        with suppress(FileExistsError):
            os.close(create_private_file(path))
    return open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | extra_flags), "rb+", buffering=0)


def _merge_record(file: BinaryIO, key: bytes, flags: int, written_at: int) -> None:
    records = _read_bucket(file, key)
    index = min(range(len(records)), key=lambda index: (records[index][0] != key, records[index][2]))
    stored_flags = records[index][1] if records[index][0] == key else 0
    offset = _get_bucket_offset(key) + index * _RECORD.size
    os.pwrite(file.fileno(), _RECORD.pack(key, flags | stored_flags, written_at), offset)


def _read_bucket(file: BinaryIO, key: bytes) -> list[tuple[bytes, int, int]]:
    bucket = os.pread(file.fileno(), _BUCKET_SIZE, _get_bucket_offset(key))
    return list(_RECORD.iter_unpack(bucket.ljust(_BUCKET_SIZE, b"\0")))


def _get_bucket_offset(key: bytes) -> int:
    return int.from_bytes(key) * _BUCKET_SIZE % _TABLE_SIZE
