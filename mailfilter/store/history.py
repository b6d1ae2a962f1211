"""The history: one row per message that the daemon handled, without the body, and hourly counts for reports.

It has its own file and write lock, so it blocks neither the quarantine nor a trainer. A batch is stored atomically.
Raises MailfilterError.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.store import search
from mailfilter.store.db.connection import Row, batch_in_clauses
from mailfilter.store.db.database import Database, Schema, Table, open_database
from mailfilter.store.paging import Condition, Listing, PagePosition, ResultPage, build_page
from mailfilter.store.search import Query, sanitize_text

MAX_ROW_COUNT = 2_000_000
# The history is optional, so it leaves this much disk space to the quarantine and the model.
_MIN_FREE_BYTES = 64 << 20
_IDLE_TRANSACTION_TIMEOUT = 10
_PRUNE_BATCH_SIZE = 20_000
_HOUR_SECONDS = 3600

_MESSAGES_TABLE = Table(
    "history_messages",
    {
        **search.TERM_COLUMNS,
        "time": "real",
        "sender": "blob",
        "recipients": "blob",  # NUL-separated
        "author": "text",
        "author_name": "text",
        "subject": "text",
        "score": "real",
        "verdict": "text",
        "reason": "text",
        "signals": "text",  # space-separated
        "action": "text",
        "reply": "text",
        "quarantine_id": "text",
        "outgoing": "int",
        "old_verdict": "text",
        "id": "int",  # consecutive, so MAX_ROW_COUNT is enforced without counting rows
    },
    primary_key=("id",),
    indexes=(("time", "id"),),
)
_COUNTS_TABLE = Table(
    "history_counts",
    {"hour": "int", "domain": "text", "outcome": "text", "messages": "int"},
    primary_key=("hour", "domain", "outcome"),
)
SCHEMA = Schema("history", 1, (_MESSAGES_TABLE, _COUNTS_TABLE))
# The domain under which every message is counted once, however many domains its recipients are in.
ALL_DOMAINS = ""


class HistoryEntry(NamedTuple):
    """One handled message. `old_verdict` is the verdict of another filter under the `shadow` setting, or "".

    `action` is `tag`, `quarantine`, `redirect` or `reject`; `deferred` or `refused` if the action failed; or `release`
    for a release from the quarantine. `sort` records `move` or `keep`. `id` is assigned when the entry is stored.
    """

    time: float
    sender: bytes
    recipients: Sequence[bytes]
    from_address: str
    from_name: str
    subject: str
    score: float
    verdict: str
    reason: str
    signals: Sequence[str]
    action: str
    reply: str = ""
    quarantine_id: str = ""
    outgoing: bool = False
    old_verdict: str = ""
    id: int = 0

    def get_outcomes(self) -> list[str]:
        """Return the names of the report counters that this entry increments."""
        if self.action == "release":
            return ["released"]
        if self.action in ("deferred", "refused"):
            return ["failed"]
        if self.outgoing:
            return ["outgoing"]
        if self.reason == "released":  # already counted on its first arrival
            return []
        if self.verdict == "spam":
            return ["caught", "only_we_caught"] if self.old_verdict == "ham" else ["caught"]
        return ["delivered", "only_old_caught"] if self.old_verdict == "spam" else ["delivered"]


_SELECT_SQL = (
    "SELECT time, sender, recipients, author, author_name, subject, score, verdict, reason, signals, action, reply, "
    "quarantine_id, outgoing, old_verdict, id FROM history_messages"
)
_DISAGREEMENT_CONDITION = Condition(
    "old_verdict <> '' AND (verdict = 'spam') <> (old_verdict = 'spam') AND outgoing = 0 "
    "AND action NOT IN ('deferred', 'refused') AND reason <> 'released'"
)


class History:
    """Each call opens its own connection, so an instance is thread-safe and stays usable after a fork or an outage."""

    def __init__(self, settings: Settings, timeout: float = 15) -> None:
        self._settings = settings
        self._timeout = timeout

    def add(self, entries: Sequence[HistoryEntry]) -> None:
        if not entries or not self._settings.history_days:
            return
        rows, counts = [_serialize_entry(entry) for entry in entries], _count_hourly_outcomes(entries)
        with (
            open_database(self._settings, SCHEMA, create=True, timeout=self._timeout) as database,
            database.begin_write(_IDLE_TRANSACTION_TIMEOUT),
        ):
            database.require_free_space(_MIN_FREE_BYTES)
            last_id = database.query("SELECT MAX(id) FROM history_messages")[0][0] or 0
            database.execute_many(_MESSAGES_TABLE.insert_sql, [(*row, id) for id, row in enumerate(rows, last_id + 1)])
            database.execute("DELETE FROM history_messages WHERE id <= ?", (last_id + len(rows) - MAX_ROW_COUNT,))
            database.execute_many(
                f"{_COUNTS_TABLE.insert_sql} ON CONFLICT (hour, domain, outcome) "
                "DO UPDATE SET messages = history_counts.messages + excluded.messages",
                [(*key, count) for key, count in counts.items()],
            )

    def prune(self) -> None:
        """Delete entries older than `history_days`, in short transactions. Do nothing if `history_days` is 0."""
        if self._settings.history_days and (database := self._open_database()):
            cutoff = time.time() - self._settings.history_days * 86400
            expired_ids_sql = f"SELECT id FROM history_messages WHERE time < ? ORDER BY time LIMIT {_PRUNE_BATCH_SIZE}"
            with database:
                while database.execute(f"DELETE FROM history_messages WHERE id IN ({expired_ids_sql})", (cutoff,)):
                    database.purge_deleted_data()
                database.execute("DELETE FROM history_counts WHERE hour < ?", (int(cutoff) - _HOUR_SECONDS,))

    def search(
        self,
        query: Query,
        after: str = "",
        limit: int = 50,
        *,
        newest_first: bool = True,
        disagreements_only: bool = False,
    ) -> ResultPage[HistoryEntry]:
        """Return a page of matches. `disagreements_only` selects mail that only one of the two filters called spam."""
        clause = _build_listing(query, newest_first, disagreements_only).build_page_clause(after, limit)
        if not (database := self._open_database()):
            return ResultPage([])
        with database, database.begin_read():
            rows = database.query(f"{_SELECT_SQL} {clause.sql}", clause.params)
        return build_page([_deserialize_entry(row) for row in rows], limit, lambda entry: (entry.time, entry.id))

    def get_page_position(
        self, query: Query, after: str, limit: int, *, disagreements_only: bool = False
    ) -> PagePosition:
        """Return the position of the page that `search` returns for the same arguments."""
        if not (database := self._open_database()):
            return PagePosition()
        with database, database.begin_read():
            return _build_listing(query, True, disagreements_only).get_page_position(database, after, limit)

    def find_releases(self, quarantine_ids: Iterable[str], since: float) -> list[HistoryEntry]:
        """Return the releases of `quarantine_ids`. This scans the entries from the Unix time `since` onward."""
        if not (database := self._open_database()):
            return []
        sql = f"{_SELECT_SQL} WHERE time >= ? AND action = 'release' AND quarantine_id"
        with database, database.begin_read():
            return [
                _deserialize_entry(row)
                for in_clause, batch in batch_in_clauses(map(sanitize_text, quarantine_ids))
                for row in database.query(f"{sql} {in_clause}", (float(since), *batch))
            ]

    def count_outcomes(self, boundaries: Sequence[float]) -> list[Counter[tuple[str, str]]]:
        """Return message counts by (domain, outcome) for each period between consecutive `boundaries`.

        `boundaries` are Unix times. All but the first must be on the hour.
        """
        periods = [Counter[tuple[str, str]]() for _ in boundaries[1:]]
        if not periods or not (database := self._open_database()):
            return periods
        first_hour = _get_hour_start(boundaries[0] + _HOUR_SECONDS - 1e-3)
        with database, database.begin_read():
            # The counts are hourly, so the partial hour before `first_hour` is counted from the message rows.
            partial_hour_rows = database.stream(
                f"{_SELECT_SQL} WHERE time >= ? AND time < ?", (float(boundaries[0]), float(first_hour))
            )
            for (_, domain, outcome), count in _count_hourly_outcomes(
                map(_deserialize_entry, partial_hour_rows)
            ).items():
                periods[0][domain, outcome] += count
            for period, (start, end) in zip(periods, pairwise(boundaries), strict=True):
                for domain, outcome, count in database.query(
                    "SELECT domain, outcome, SUM(messages) FROM history_counts WHERE hour >= ? AND hour < ? "
                    "GROUP BY domain, outcome",
                    (max(int(start), first_hour), int(end)),
                ):
                    period[domain, outcome] += int(count)
        return periods

    def _open_database(self) -> Database | None:
        return open_database(self._settings, SCHEMA, create=False, timeout=self._timeout)


def get_domain(address: bytes) -> str:
    _, separator, domain = search.fold_search_address(address).rpartition("@")
    return sanitize_text(domain) if separator else ALL_DOMAINS


def _build_listing(query: Query, newest_first: bool, disagreements_only: bool) -> Listing:
    conditions = search.build_conditions(query, "time") + ([_DISAGREEMENT_CONDITION] if disagreements_only else [])
    return Listing(_MESSAGES_TABLE.name, conditions, "time", newest_first, int)


def _count_hourly_outcomes(entries: Iterable[HistoryEntry]) -> Counter[tuple[int, str, str]]:
    """Count by (hour, domain, outcome). The domain is the local one: the recipients', or the sender's if outgoing."""
    return Counter(
        (_get_hour_start(entry.time), domain, outcome)
        for entry in entries
        for domain in {ALL_DOMAINS, *map(get_domain, [entry.sender] if entry.outgoing else entry.recipients)}
        for outcome in entry.get_outcomes()
    )


def _get_hour_start(timestamp: float) -> int:
    """Return the start of the local hour, which in some time zones is on the half hour in UTC."""
    return int(timestamp) - (int(timestamp) + time.localtime(timestamp).tm_gmtoff) % _HOUR_SECONDS


def _serialize_entry(entry: HistoryEntry) -> Row:
    """Return the row for `entry`, without the `id` column."""
    return (
        *search.build_search_terms(entry.sender, entry.from_address, entry.from_name, entry.recipients, entry.subject),
        float(entry.time),
        entry.sender,
        b"\0".join(entry.recipients),
        *map(sanitize_text, (entry.from_address, entry.from_name, entry.subject)),
        float(entry.score),
        entry.verdict,
        entry.reason,
        " ".join(entry.signals),
        entry.action,
        sanitize_text(entry.reply),
        entry.quarantine_id,
        int(entry.outgoing),
        entry.old_verdict,
    )


def _deserialize_entry(row: Row) -> HistoryEntry:
    timestamp, sender, recipients, *middle_fields, signals, action, reply, quarantine_id, outgoing, old_verdict, id = (
        row
    )
    addresses = recipients.split(b"\0") if recipients else []
    trailing_fields = signals.split(), action, reply, quarantine_id, bool(outgoing), old_verdict, id
    return HistoryEntry._make((timestamp, sender, addresses, *middle_fields, *trailing_fields))
