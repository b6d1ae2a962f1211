"""The quarantine's tables, and the migration from version 1. Database errors propagate."""

import math
import re
from collections.abc import Iterable

from mailfilter.store.db.database import Migration, Schema, SqlExecutor, Table
from mailfilter.store.search import TERM_COLUMNS, build_search_terms, fold_search_address, sanitize_text

_ENTRIES_TABLE_V1 = Table(
    "quarantine_entries",
    {
        "id": "text",
        "received": "real",
        "sender": "blob",
        "recipients": "blob",  # NUL-separated
        "subject": "text",
        "score": "real",
        "size": "int",
        "claimed_until": "real",  # 0 unless a release is in progress
    },
    primary_key=("id",),
    indexes=(("received", "id"),),
)
ENTRIES_TABLE = _ENTRIES_TABLE_V1._replace(
    columns={
        **_ENTRIES_TABLE_V1.columns,
        "author": "text",
        "author_name": "text",
        "reason": "text",
        "signals": "text",  # space-separated
        **TERM_COLUMNS,
    }
)
MAIL_TABLE = Table("quarantine_mail", {"id": "text", "raw": "blob"}, primary_key=("id",))
# One row per entry and recipient, for per-user listings. `notified` is 1 once a digest has listed the entry.
COPIES_TABLE = Table(
    "quarantine_copies",
    {"entry": "text", "recipient": "blob", "notified": "int"},
    primary_key=("entry", "recipient"),
    indexes=(("recipient", "notified"),),
)
# A single row, so that neither the size limit nor `status` has to sum the entries.
# `shortfall` is the number of bytes that must still be freed for the last refused message to fit.
TOTALS_TABLE = Table(
    "quarantine_totals", {"id": "int", "messages": "int", "bytes": "int", "shortfall": "int"}, primary_key=("id",)
)

_MIGRATION_BATCH_SIZE = 500
_MAX_HEADER_BYTES = 64 << 10
_FROM_FIELD_PATTERN = re.compile(rb"^from[ \t]*+:((?:.|\n(?=[ \t])){0,2000})", re.I | re.M)
_BLANK_LINE_PATTERN = re.compile(rb"\n\r?\n")
_ADDRESS_PATTERN = re.compile(rb'[^\s<>",;()@]{1,64}+@[^\s<>",;()@]++')


def make_recipient_key(address: bytes) -> bytes:
    return fold_search_address(address).encode(errors="surrogateescape")


def build_copy_rows(id: str, recipients: Iterable[bytes]) -> list[tuple[str, bytes, int]]:
    return [(id, key, 0) for key in set(map(make_recipient_key, recipients))]


def _populate_search_columns(database: SqlExecutor) -> None:
    """Fill in the From address, the search terms and the per-recipient rows, which version 1 lacks."""
    cursor = (-math.inf, "")
    # Paginate in arrival order, which is also the order of the rows on disk.
    while rows := database.query(
        f"SELECT id, received, sender, recipients, subject, (SELECT substr(raw, 1, {_MAX_HEADER_BYTES}) "
        "FROM quarantine_mail m WHERE m.id = e.id) FROM quarantine_entries e "
        f"WHERE (received, id) > (?, ?) ORDER BY received, id LIMIT {_MIGRATION_BATCH_SIZE}",
        cursor,
    ):
        updates, copy_rows = [], []
        for id, received_at, sender, packed_recipients, subject, raw_prefix in rows:
            cursor = received_at, id
            from_address, recipients = _parse_from_address(raw_prefix or b""), packed_recipients.split(b"\0")
            updates.append((from_address, *build_search_terms(sender, from_address, "", recipients, subject), id))
            copy_rows += build_copy_rows(id, recipients)
        assignments = ", ".join(f"{column} = ?" for column in ("author", *TERM_COLUMNS))
        database.execute_many(f"UPDATE quarantine_entries SET {assignments} WHERE id = ?", updates)
        database.execute_many(COPIES_TABLE.insert_sql, copy_rows)


def _parse_from_address(raw_prefix: bytes) -> str:
    """Return the last address in From, since a display name precedes its address. This layer does not decode names."""
    field_match = _FROM_FIELD_PATTERN.search(_BLANK_LINE_PATTERN.split(raw_prefix, 1)[0])
    addresses = (
        _ADDRESS_PATTERN.findall(b" ".join(re.findall(rb"<[^<>]*+>", field_match[1])) or field_match[1])
        if field_match
        else []
    )
    return sanitize_text(addresses[-1].decode(errors="replace")) if addresses else ""


SCHEMA_V1 = Schema("quarantine", 1, (_ENTRIES_TABLE_V1, MAIL_TABLE, TOTALS_TABLE))
_MIGRATION_TO_V2 = Migration(
    SCHEMA_V1.tables,
    _populate_search_columns,
    {f"quarantine_entries.{column}": "''" for column in ("author_name", "reason", "signals")},
)
SCHEMA = Schema("quarantine", 2, (ENTRIES_TABLE, MAIL_TABLE, COPIES_TABLE, TOTALS_TABLE), (_MIGRATION_TO_V2,))
