"""Stores the names of the rules that applied to a message, and counts them in the history. Raises MailfilterError.

The history and the quarantine keep each name in their `signals` column, with a prefix that no signal has.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.store.db.database import open_database
from mailfilter.store.history import SCHEMA

_RULE_PREFIX = "rule:"


class RuleHits(NamedTuple):
    """`last_hit_at` is a Unix time, or 0."""

    message_count: int = 0
    last_hit_at: float = 0.0


def pack_signals(signals: Sequence[str], rule_names: Sequence[str]) -> tuple[str, ...]:
    return *[_RULE_PREFIX + name for name in rule_names], *signals


def list_rule_names(stored_signals: Sequence[str]) -> list[str]:
    return [name.removeprefix(_RULE_PREFIX) for name in stored_signals if name.startswith(_RULE_PREFIX)]


def list_signal_names(stored_signals: Sequence[str]) -> list[str]:
    return [name for name in stored_signals if not name.startswith(_RULE_PREFIX)]


def count_rule_hits(settings: Settings, since: float) -> dict[str, RuleHits]:
    """Return the hits of each rule from the Unix time `since`. Deferred mail counts only when it is retried."""
    hits_by_name: dict[str, RuleHits] = {}
    if not (database := open_database(settings, SCHEMA, create=False, timeout=15)):
        return hits_by_name
    with database, database.begin_read():
        for signals, message_count, last_hit_at in database.stream(
            "SELECT signals, COUNT(*), MAX(time) FROM history_messages "
            "WHERE time >= ? AND signals LIKE ? AND action NOT IN ('deferred', 'release') GROUP BY signals",
            (float(since), f"{_RULE_PREFIX}%"),
        ):
            for name in list_rule_names(signals.split()):
                hits = hits_by_name.get(name, RuleHits())
                hits_by_name[name] = RuleHits(hits.message_count + message_count, max(hits.last_hit_at, last_hit_at))
    return hits_by_name
