"""The model's revisions in the ledger's database: a snapshot followed by numbered deltas, which every host applies.

A revision's `cells` column is one Zstandard frame of a uint32 array of shape (2, changed cell count): the
delta-encoded cell indices, then the new values. A snapshot is a delta from an all-zero table, and replaces all earlier
revisions. Undecodable revisions raise DamagedRevisionsError.
"""

import json
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from mailfilter.errors import DamagedError
from mailfilter.store.db.database import Database, Table
from mailfilter.store.model.model_file import Revision, StoredModel

if TYPE_CHECKING:
    from numpy.typing import NDArray

REVISIONS_TABLE = Table(
    "ledger_revisions",
    {
        "number": "int",
        "token": "text",
        "snapshot": "int",
        "size": "int",
        "facts": "text",
        "dictionary": "blob",
        "cells": "blob",
    },
    primary_key=("number",),
)

# A new snapshot is written when the total size of the deltas exceeds both this and the size of the current snapshot.
_MIN_COMPACTION_BYTES = 16 << 20
_MAX_DELTA_COUNT = 2000


class DamagedRevisionsError(DamagedError):
    """The revisions cannot be decoded. The model can be rebuilt from the ledger's examples."""


def get_latest_revision(database: Database) -> Revision:
    rows = database.query("SELECT number, token FROM ledger_revisions ORDER BY number DESC LIMIT 1")
    return Revision(*rows[0]) if rows else Revision()


def get_latest_metadata(database: Database) -> dict[str, Any]:
    rows = database.query("SELECT facts FROM ledger_revisions ORDER BY number DESC LIMIT 1")
    return dict(json.loads(rows[0][0])) if rows else {}


def get_dictionary(database: Database) -> str:
    """Return the latest model's site dictionary, which is stored only in the snapshot."""
    rows = database.query("SELECT dictionary FROM ledger_revisions WHERE snapshot = 1")
    return "".join([encoded_dictionary.decode() for (encoded_dictionary,) in rows])


def apply_new_revisions(database: Database, base: StoredModel | None, cell_count: int) -> StoredModel | None:
    """Return the latest model, or None if there are no revisions.

    Start from `base` if its revision is stored, and otherwise from a table of `cell_count` zeros.
    """
    from compression.zstd import ZstdError, decompress

    with database.begin_read():
        revision = get_latest_revision(database)
        if base and base.revision == revision:
            return base
        if not revision.number:
            return None
        if base and database.query("SELECT 1 FROM ledger_revisions WHERE number = ? AND token = ?", base.revision):
            base_number, table = base.revision.number, base.table.copy()
        else:
            base_number, table = 0, np.zeros(cell_count, np.uint32)
        deltas_sql = "SELECT cells FROM ledger_revisions WHERE number > ? ORDER BY number"
        try:
            for (compressed,) in database.query(deltas_sql, (base_number,)):
                index_deltas, values = np.frombuffer(decompress(compressed), "<u4").reshape(2, -1)
                table[index_deltas.cumsum(dtype=np.intp)] = values
            return StoredModel(revision, get_latest_metadata(database), table, get_dictionary(database))
        except ZstdError, ValueError, IndexError:
            raise DamagedRevisionsError(f"the model in {database.name} is damaged; run `mailfilter rebuild`") from None


def append_revision(
    database: Database, base: StoredModel | None, metadata: dict[str, Any], table: NDArray[np.uint32], dictionary: str
) -> StoredModel:
    """Store `table` as a delta from the latest model `base`, or as a snapshot if `base` is None.

    Requires a write transaction.
    """
    from compression.zstd import CompressionParameter, compress

    sizes = [size for (size,) in database.query("SELECT size FROM ledger_revisions ORDER BY number")]
    if sum(sizes[1:]) > max([*sizes[:1], _MIN_COMPACTION_BYTES]) or len(sizes) > _MAX_DELTA_COUNT:
        base = None
    changed_indices = (table != (0 if base is None else base.table)).nonzero()[0]
    changes = np.concatenate((np.diff(changed_indices, prepend=0).astype(np.uint32), table.take(changed_indices)))
    options: dict[int, int] = {CompressionParameter.compression_level: 1, CompressionParameter.checksum_flag: 1}
    compressed = compress(changes.data, options=options)
    revision = Revision(get_latest_revision(database).number + 1, os.urandom(8).hex())
    if base is None:
        database.execute("DELETE FROM ledger_revisions")
    encoded_dictionary = dictionary.encode() if base is None else b""
    database.execute(
        REVISIONS_TABLE.insert_sql,
        (*revision, int(base is None), len(compressed), json.dumps(metadata), encoded_dictionary, compressed),
    )
    return StoredModel(revision, metadata, table, dictionary)
