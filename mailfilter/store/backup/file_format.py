"""Reads and writes the backup file format in bounded memory. An invalid file raises DamagedError.

    mailfilter backup 1 LF
    blocks, each an 8-byte length and a zstd frame that contains one line of JSON followed by blobs
    the SHA-256 of all preceding bytes

The first block maps each schema name to its version. Each later block contains rows of one table. In the JSON, each
blob is replaced by its length.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from compression import zstd
from typing import Any, BinaryIO

from mailfilter.errors import DamagedError
from mailfilter.store.db.connection import Row
from mailfilter.store.db.schema import Table, require_version

VERSION = 1
_BLOCK_BYTES = 4 << 20
_MAX_BLOCK_ROW_COUNT = 10_000
_LENGTH_BYTES = 8
_DIGEST_BYTES = 32


def _get_blob_column_indices(table: Table) -> list[int]:
    return [index for index, column_type in enumerate(table.columns.values()) if column_type == "blob"]


class BackupWriter:
    def __init__(self, file: BinaryIO, versions: Mapping[str, int]) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self._write(b"mailfilter backup %d\n" % VERSION)
        self._write_block(versions, [])

    def write_table(self, table: Table, rows: Iterable[Row]) -> None:
        row_iterator = iter(rows)
        while self._write_next_block(table, row_iterator):
            pass

    def finish(self) -> None:
        self._write(self._digest.digest())

    def _write_next_block(self, table: Table, rows: Iterator[Row]) -> bool:
        blob_indices = _get_blob_column_indices(table)
        block, blobs, size = [], [], 0
        for cells in map(list, rows):
            for index in blob_indices:
                if cells[index] is not None:
                    blobs.append(cells[index])
                    cells[index] = len(cells[index])
                    size += cells[index]
            block.append(cells)
            if size >= _BLOCK_BYTES or len(block) >= _MAX_BLOCK_ROW_COUNT:
                break
        if block:
            self._write_block({"table": table.name, "columns": list(table.columns), "rows": block}, blobs)
        return bool(block)

    def _write_block(self, header: object, blobs: list[bytes]) -> None:
        frame = zstd.compress(b"".join([json.dumps(header).encode(), b"\n", *blobs]), level=1)
        self._write(len(frame).to_bytes(_LENGTH_BYTES))
        self._write(frame)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._digest.update(data)


class BackupReader:
    """The constructor verifies the checksum of the whole `file`, which must be seekable."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._end_offset = file.seek(0, os.SEEK_END) - _DIGEST_BYTES
        file.seek(0)
        magic_match = re.fullmatch(rb"mailfilter backup (\d+)\n", file.readline(40))
        if not magic_match:
            raise DamagedError(f"{name} is not a mailfilter backup, or is truncated; nothing was restored")
        require_version(name, int(magic_match[1]), VERSION)
        self._verify_checksum()
        file.seek(magic_match.end())
        try:
            self.versions = {schema: int(version) for schema, version in self._read_block()[0].items()}
        except ValueError, TypeError, AttributeError, zstd.ZstdError:
            raise self._make_damaged_error() from None
        self._start_offset = file.tell()

    def iter_blocks(self, tables: Iterable[Table]) -> Iterator[tuple[Table, list[list[Any]]]]:
        tables_by_name = {table.name: table for table in tables}
        self._file.seek(self._start_offset)
        try:
            while self._file.tell() < self._end_offset:
                header, blobs = self._read_block()
                table = tables_by_name[header["table"]]
                if header["columns"] != list(table.columns):
                    raise self._make_damaged_error()
                blob_indices = _get_blob_column_indices(table)
                for cells in header["rows"]:
                    for index in blob_indices:
                        if cells[index] is not None:
                            cells[index] = blobs.read(cells[index])
                yield table, header["rows"]
        except ValueError, TypeError, LookupError, zstd.ZstdError:
            raise self._make_damaged_error() from None

    def _verify_checksum(self) -> None:
        digest = hashlib.sha256()
        self._file.seek(0)
        for offset in range(0, self._end_offset, _BLOCK_BYTES):
            digest.update(self._file.read(min(_BLOCK_BYTES, self._end_offset - offset)))
        if self._file.read() != digest.digest():
            raise self._make_damaged_error()

    def _read_block(self) -> tuple[Any, io.BytesIO]:
        length = min(int.from_bytes(self._file.read(_LENGTH_BYTES)), self._end_offset)
        content = io.BytesIO(zstd.decompress(self._file.read(length)))
        return json.loads(content.readline()), content

    def _make_damaged_error(self) -> DamagedError:
        return DamagedError(f"{self._name} is truncated or damaged; nothing was restored")
