"""Tries the rules on stored mail, and lists them with their recent hits. Changes nothing. Raises MailfilterError."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mailfilter.app.classify import create_synced_filter
from mailfilter.authentication.records import add_recorded_verification
from mailfilter.concurrency.pool import map_in_parallel
from mailfilter.concurrency.progress import ProgressBar
from mailfilter.config.rules import Rule
from mailfilter.config.settings import Settings
from mailfilter.engine import Filter
from mailfilter.message.envelope import Envelope, parse_recorded_envelope
from mailfilter.message.headers import trace
from mailfilter.message.headers.parsing import get_field_values, parse_subject
from mailfilter.policy.decision import Decision
from mailfilter.store.rule_hits import RuleHits, count_rule_hits
from mailfilter.training.ingest.tasks import (
    EntryWithOrigin,
    WarningCallback,
    create_tasks,
    estimate_task_bytes,
    read_entry_groups,
    report_skipped,
)

RECENT_DAY_COUNT = 7

_MAX_RECIPIENT_COUNT = 100


class RuleTrial(NamedTuple):
    """One message's result. The verdicts are those of the first recipient to whom a rule applies."""

    source: str
    subject: str
    rule_names: tuple[str, ...]
    verdict: str
    verdict_without_rules: str
    warning: str


class TrialOptions(NamedTuple):
    """`recipient` replaces the recorded recipients. With `is_outgoing`, each message's sender counts as logged in."""

    recipient: str = ""
    is_outgoing: bool = False


def list_rules_with_hits(settings: Settings) -> list[tuple[Rule, RuleHits]]:
    hits_by_name = count_rule_hits(settings, time.time() - RECENT_DAY_COUNT * 86400) if settings.rules else {}
    return [(rule, hits_by_name.get(rule.name, RuleHits())) for rule in settings.rules]


def try_rules(
    settings: Settings, paths: Sequence[str], options: TrialOptions, progress: ProgressBar, warn: WarningCallback
) -> Iterator[RuleTrial]:
    """Yield a result for every message at `paths`, in order."""
    tasks = create_tasks(paths, settings, progress)
    run_task = partial(_run_task, create_synced_filter(settings, warn), replace(settings, rules=()), options)
    for trials, problems in map_in_parallel(run_task, tasks, estimate_task_bytes):
        report_skipped(problems, progress, warn)
        yield from trials


def _run_task(
    engine: Filter, settings_without_rules: Settings, options: TrialOptions, task: list[EntryWithOrigin]
) -> tuple[list[RuleTrial], list[str]]:
    trials: list[RuleTrial] = []
    problems: list[str] = []
    for group in read_entry_groups(task, problems):
        results = engine.classify([(raw, _build_envelope(raw, options, engine.settings)) for _, _, raw in group])
        for (entry, _, raw), result in zip(group, results, strict=True):
            decision = result.decide(engine.settings)
            decisions = decision.each or (decision,)
            index = next((index for index, candidate in enumerate(decisions) if candidate.rules), 0)
            names = tuple(dict.fromkeys(name for candidate in decisions for name in candidate.rules))
            verdicts = _get_verdict(decision, index), _get_verdict(result.decide(settings_without_rules), index)
            trials.append(RuleTrial(entry.source, parse_subject(raw), names, *verdicts, decision.warning))
    return trials, problems


def _get_verdict(decision: Decision, recipient_index: int) -> str:
    return (decision.each[recipient_index] if decision.each else decision).verdict


def _build_envelope(raw: bytes, options: TrialOptions, settings: Settings) -> Envelope:
    """Return the recorded envelope. Sent and exported mail records no recipient, so To and Cc stand in."""
    envelope = add_recorded_verification(raw, parse_recorded_envelope(raw, options.recipient), settings)
    if not envelope.recipients:
        values = get_field_values(raw, b"to") + get_field_values(raw, b"cc")
        addresses = [address.encode() for value in values for address in trace.parse_addresses(value)]
        envelope = envelope._replace(recipients=tuple(addresses[:_MAX_RECIPIENT_COUNT]))
    if options.is_outgoing:
        login = next(iter(trace.parse_from_addresses(raw)), "")
        return envelope._replace(can_divert=True, authenticated=True, login=login)
    return envelope
