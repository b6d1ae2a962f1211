"""Counts delivered, caught and corrected messages, by day and by domain. Raises MailfilterError."""

import time
from collections import Counter, defaultdict
from datetime import date, datetime, timedelta
from typing import NamedTuple

from mailfilter.app.quarantine import RELEASE_ORIGIN
from mailfilter.config.settings import Settings
from mailfilter.store.history import ALL_DOMAINS, History, HistoryEntry, get_domain
from mailfilter.store.ledger.corrections import list_corrections_since
from mailfilter.store.search import Query

MAX_DISAGREEMENT_COUNT = 20
# The maximum value of `history_days`.
_MAX_DAY_COUNT = 3650


class OutcomeCounts(NamedTuple):
    """Counts of messages.

    `delivered` is incoming mail classified as ham or unsure, and `caught` as spam. `corrected` is mail that users
    labeled against its verdict, including `released` mail. `failed` mail was deferred, or rejected by the next hop.
    Under `shadow`, `only_we_caught` and `only_old_caught` count the spam verdicts that the other filter did not share.
    """

    delivered: int = 0
    caught: int = 0
    corrected: int = 0
    released: int = 0
    outgoing: int = 0
    failed: int = 0
    only_we_caught: int = 0
    only_old_caught: int = 0


class Report(NamedTuple):
    """`days` has every local day since `since`, oldest first, and `domains` the site's domains, busiest first.

    A message to two domains counts once per domain, but once in its day. `disagreements` has the latest, newest first.
    """

    since: float
    total: OutcomeCounts
    days: dict[date, OutcomeCounts]
    domains: dict[str, OutcomeCounts]
    disagreements: list[HistoryEntry]


def build_report(settings: Settings, since: float | None = None) -> Report:
    """Build the report from the Unix time `since`, by default for today and the previous six days."""
    today = date.today()
    if since is None:
        since = _get_day_start(today - timedelta(6))
    since = min(max(since, _get_day_start(today - timedelta(_MAX_DAY_COUNT))), time.time())
    days = [today - timedelta(days_ago) for days_ago in range((today - date.fromtimestamp(since)).days, -1, -1)]
    history = History(settings)
    counts = dict(
        zip(days, history.count_outcomes([since, *(_get_day_start(day + timedelta(1)) for day in days)]), strict=True)
    )
    # Releases are counted from the history, which records them whether or not they were learned.
    for timestamp, labeler in list_corrections_since(settings, since, exclude_origin=RELEASE_ORIGIN):
        for domain in {ALL_DOMAINS, get_domain(labeler.encode())}:
            # Another host's clock may be ahead of ours.
            counts[min(date.fromtimestamp(timestamp), today)][domain, "corrected"] += 1

    by_day = {day: Counter[str]() for day in days}
    by_domain = defaultdict[str, Counter[str]](Counter)
    for day, outcome_counts in counts.items():
        for (domain, outcome), count in outcome_counts.items():
            by_domain[domain][outcome] += count
            if domain == ALL_DOMAINS:
                by_day[day][outcome] += count
    total = _to_outcome_counts(by_domain.pop(ALL_DOMAINS, Counter()))
    sorted_domains = sorted(by_domain, key=lambda domain: (-by_domain[domain].total(), domain))
    disagreement_count = min(total.only_we_caught + total.only_old_caught, MAX_DISAGREEMENT_COUNT)
    return Report(
        since,
        total,
        {day: _to_outcome_counts(outcome_counts) for day, outcome_counts in by_day.items()},
        {domain: _to_outcome_counts(by_domain[domain]) for domain in sorted_domains},
        history.search(Query(since=since), limit=disagreement_count, disagreements_only=True).items
        if disagreement_count
        else [],
    )


def _to_outcome_counts(outcome_counts: Counter[str]) -> OutcomeCounts:
    # The keys are the stored values of the column `history_counts.outcome`.
    return OutcomeCounts(
        delivered=outcome_counts["delivered"],
        caught=outcome_counts["caught"],
        corrected=outcome_counts["corrected"] + outcome_counts["released"],
        released=outcome_counts["released"],
        outgoing=outcome_counts["outgoing"],
        failed=outcome_counts["failed"],
        only_we_caught=outcome_counts["only_we_caught"],
        only_old_caught=outcome_counts["only_old_caught"],
    )


def _get_day_start(day: date) -> float:
    return datetime(day.year, day.month, day.day).timestamp()
