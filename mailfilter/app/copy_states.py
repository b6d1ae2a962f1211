"""Determines what became of quarantined copies, from the quarantine and the history. Raises MailfilterError."""

import time
from collections.abc import Iterable, Sequence
from typing import Literal

from mailfilter.config.settings import Settings
from mailfilter.store.address_search import is_address_match
from mailfilter.store.history import History, HistoryEntry
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.search import fold_search_address

# `deleted` includes expiry.
type CopyState = Literal["quarantined", "released", "deleted"]

_RECENT_RELEASE_SECONDS = 86_400
# Allows for the clocks of other hosts, and for a release that precedes the daemon's own history entry.
_CLOCK_SKEW_SECONDS = 3600


def group_copies_by_state(
    settings: Settings, entries: Iterable[HistoryEntry]
) -> dict[int, dict[CopyState, list[bytes]]]:
    """For each of `entries` that quarantined a message, return its recipients by state, keyed by the entry's id."""
    entries = [entry for entry in entries if entry.action == "quarantine" and entry.quarantine_id]
    states: dict[tuple[str, bytes], CopyState] = {
        (message.id, recipient): "quarantined"
        for message in Quarantine(settings).find_messages({entry.quarantine_id for entry in entries})
        for recipient in message.recipients
    }
    if changed_entries := [
        entry
        for entry in entries
        if any((entry.quarantine_id, recipient) not in states for recipient in entry.recipients)
    ]:
        since = min(entry.time for entry in changed_entries) - _CLOCK_SKEW_SECONDS
        for release in History(settings).find_releases({entry.quarantine_id for entry in changed_entries}, since):
            for recipient in release.recipients:
                states.setdefault((release.quarantine_id, recipient), "released")
    groups: dict[int, dict[CopyState, list[bytes]]] = {entry.id: {} for entry in entries}
    for entry in entries:
        for recipient in entry.recipients:
            groups[entry.id].setdefault(states.get((entry.quarantine_id, recipient), "deleted"), []).append(recipient)
    return groups


def find_recently_released(
    settings: Settings, ids: Sequence[str], addresses: Sequence[bytes], recipient_terms: Sequence[str]
) -> set[str]:
    """Return the `ids` released in the last day to a recipient that `addresses` and `recipient_terms` select."""
    selected_keys = set(map(fold_search_address, addresses))
    return {
        release.quarantine_id
        for release in History(settings).find_releases(ids, time.time() - _RECENT_RELEASE_SECONDS)
        for key in map(fold_search_address, release.recipients)
        if (not selected_keys or key in selected_keys)
        and (not recipient_terms or any(is_address_match(term, key) for term in recipient_terms))
    }
