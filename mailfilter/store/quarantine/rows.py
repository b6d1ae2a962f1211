"""Row-level quarantine operations, which run inside the caller's transaction. Raises MailfilterError."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.store.address_search import parse_address_term
from mailfilter.store.db.connection import Row, batch_in_clauses
from mailfilter.store.db.database import Database
from mailfilter.store.quarantine.schema import (
    COPIES_TABLE,
    ENTRIES_TABLE,
    MAIL_TABLE,
    TOTALS_TABLE,
    build_copy_rows,
    make_recipient_key,
)
from mailfilter.store.search import build_search_terms, fold_search_address, sanitize_text


class NotQuarantinedError(MailfilterError):
    """The message is not in the quarantine, or not for the given recipient."""


class AlreadyClaimedError(TemporaryError):
    """Another process is releasing the message."""


class QuarantinedMessage(NamedTuple):
    """A quarantine entry. `from_name`, `reason` and `signals` are empty in entries stored by release 1.0.0."""

    id: str
    received_at: float
    sender: bytes
    recipients: list[bytes]
    subject: str
    score: float
    size: int
    claimed_until: float
    from_address: str
    from_name: str
    reason: str
    signals: Sequence[str]

    def select_recipients(self, addresses: Sequence[bytes], terms: Sequence[str] = ()) -> list[bytes]:
        """Return the recipients that are among `addresses` and match one of the search `terms`. Either may be empty.

        Raise NotQuarantinedError if an address is no recipient, or if no recipient matches `terms`.
        """
        addresses_by_key = {fold_search_address(address): address for address in addresses}
        recipient_keys = set(map(fold_search_address, self.recipients))
        for key, address in addresses_by_key.items():
            if key not in recipient_keys:
                raise NotQuarantinedError(f"{self.id} is not quarantined for {address.decode(errors='replace')}")
        selected_keys = set(addresses_by_key or recipient_keys)
        if terms:
            selected_keys = {key for term in terms for key in _select_matching_keys(selected_keys, term)}
        if terms and not selected_keys:
            raise NotQuarantinedError(f"{self.id} is not quarantined for {', '.join(terms)}")
        return [recipient for recipient in self.recipients if fold_search_address(recipient) in selected_keys]


MESSAGE_COLUMNS = (
    "id, received, sender, recipients, subject, score, size, claimed_until, author, author_name, reason, signals"
)
SELECT_SQL = f"SELECT {MESSAGE_COLUMNS} FROM quarantine_entries"


def make_not_quarantined_error(id: str) -> NotQuarantinedError:
    return NotQuarantinedError(f"no message {id} is in the quarantine; it may have been released or deleted already")


def deserialize_message(row: Row) -> QuarantinedMessage:
    id, received_at, sender, recipients, *middle_fields, signals = row
    return QuarantinedMessage._make((id, received_at, sender, recipients.split(b"\0"), *middle_fields, signals.split()))


def serialize_message(message: QuarantinedMessage) -> Row:
    """Return the values of MESSAGE_COLUMNS."""
    id, received_at, sender, recipients, *middle_fields, signals = message
    return id, received_at, sender, b"\0".join(recipients), *middle_fields, " ".join(signals)


def insert_message(database: Database, message: QuarantinedMessage, raw: bytes) -> None:
    search_terms = build_search_terms(
        message.sender, message.from_address, message.from_name, message.recipients, message.subject
    )
    database.execute(ENTRIES_TABLE.insert_sql, (*serialize_message(message), *search_terms))
    database.execute(MAIL_TABLE.insert_sql, (message.id, raw))
    database.execute_many(COPIES_TABLE.insert_sql, build_copy_rows(message.id, message.recipients))


def get_message(database: Database, id: str) -> QuarantinedMessage:
    for row in database.query(f"{SELECT_SQL} WHERE id = ?", (id,)):
        return deserialize_message(row)
    raise make_not_quarantined_error(id)


def get_unclaimed_message(database: Database, id: str) -> QuarantinedMessage:
    message = get_message(database, id)
    if (remaining_seconds := message.claimed_until - database.get_current_time()) > 0:
        raise AlreadyClaimedError(
            f"{id} is being released by another process; if that has died, try again in {remaining_seconds:.0f} s"
        )
    return message


def read_raw_message(database: Database, id: str) -> bytes:
    raw: bytes = database.query("SELECT raw FROM quarantine_mail WHERE id = ?", (id,))[0][0]
    return raw


def get_totals(database: Database) -> Row:
    return next(iter(database.query("SELECT messages, bytes, shortfall FROM quarantine_totals")), (0, 0, 0))


def set_totals(database: Database, message_count: int, total_bytes: int, shortfall: int) -> None:
    """Store the totals. An empty quarantine has no totals row, so that a restore treats it as having no data."""
    database.execute("DELETE FROM quarantine_totals")
    if message_count or shortfall:
        database.execute(TOTALS_TABLE.insert_sql, (1, message_count, total_bytes, shortfall))


def add_recipients(database: Database, message: QuarantinedMessage, recipients: Sequence[bytes]) -> None:
    """Add those of `recipients` that the stored `message` lacks."""
    _set_recipients(database, message.id, list(dict.fromkeys([*message.recipients, *recipients])))
    database.execute_many(
        f"{COPIES_TABLE.insert_sql} ON CONFLICT (entry, recipient) DO NOTHING", build_copy_rows(message.id, recipients)
    )


def drop_recipients(database: Database, message: QuarantinedMessage, recipients: Iterable[bytes]) -> None:
    dropped = set(recipients)
    if remaining := [recipient for recipient in message.recipients if recipient not in dropped]:
        _set_recipients(database, message.id, remaining)
        keys = set(map(make_recipient_key, dropped)) - set(map(make_recipient_key, remaining))
        database.execute_many(
            "DELETE FROM quarantine_copies WHERE entry = ? AND recipient = ?", [(message.id, key) for key in keys]
        )
    else:
        remove_messages(database, {message.id: message.size})


def remove_messages(database: Database, sizes: Mapping[str, int]) -> None:
    """Delete the messages in `sizes`, which maps ids to sizes in bytes. Supports every schema version."""
    for table in database.schema.tables:
        if table is not TOTALS_TABLE:  # every other table's primary key starts with the entry id
            for in_clause, batch in batch_in_clauses(sizes):
                database.execute(f"DELETE FROM {table.name} WHERE {table.primary_key[0]} {in_clause}", batch)
    message_count, total_bytes, shortfall = get_totals(database)
    freed_bytes = sum(sizes.values())
    set_totals(database, message_count - len(sizes), total_bytes - freed_bytes, max(shortfall - freed_bytes, 0))


def _select_matching_keys(keys: set[str], term: str) -> set[str]:
    """Return the `keys` that match every word of `term` or, if only several keys together do, those that match any."""
    keys_by_word = [
        {key for key in keys if pattern.is_found_in(sanitize_text(key))} for pattern in parse_address_term(term)
    ]
    return set.intersection(*keys_by_word) or (set.union(*keys_by_word) if all(keys_by_word) else set())


def _set_recipients(database: Database, id: str, recipients: Sequence[bytes]) -> None:
    _, recipient_terms, _ = build_search_terms(b"", "", "", recipients, "")
    database.execute(
        "UPDATE quarantine_entries SET recipients = ?, recipient_terms = ? WHERE id = ?",
        (b"\0".join(recipients), recipient_terms, id),
    )
