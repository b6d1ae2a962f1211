"""Collects the filter's state and advice for the admin. Storage errors are reported as advice, not raised."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from mailfilter.app.labelers import UnconfirmedSummary, summarize_unconfirmed
from mailfilter.classifier.metadata import MIN_EXAMPLE_COUNT, ModelMetadata
from mailfilter.classifier.scoring import can_classify
from mailfilter.config.settings import Settings
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.policy.digest_recipients import describe_unreachable_recipients
from mailfilter.store.daemon_lock import is_daemon_running
from mailfilter.store.db.database import redact_url
from mailfilter.store.files import check_free_space
from mailfilter.store.ledger.queries import Ledger, open_existing_ledger
from mailfilter.store.ledger.schema import ExampleState
from mailfilter.store.outbound_usage import list_exceeded_logins
from mailfilter.store.popular_domains import check_site_list
from mailfilter.store.quarantine.queries import Quarantine, QuarantineSummary
from mailfilter.training.artifacts import SAMPLE_SIZE, detect_artifact
from mailfilter.training.refit import RECENT_ROW_COUNT, is_contradicted, unpack_stored_excerpt

# Seconds to wait for a database that is locked or unreachable.
_DATABASE_TIMEOUT = 1.2
_RECOMMENDED_EXAMPLE_COUNT = 50
_MAX_SPAM_TO_HAM_RATIO, _SUFFICIENT_HAM_COUNT = 5, 1000
_STALE_DAYS = 60
# With at least this many examples of a class, a higher error rate is a fault, not a lack of training data.
_MIN_HAM_COUNT_FOR_FAULT, _MAX_FALSE_POSITIVE_RATE = 200, 0.01
_MIN_SPAM_COUNT_FOR_FAULT, _MAX_FALSE_NEGATIVE_RATE = 100, 0.33
# Tolerated fractions of contradicted labels. Every site has some spam in its inboxes, which is excluded harmlessly.
_MIN_CONTRADICTED_COUNT, _MAX_CONTRADICTED_FITTED_RATIO, _MAX_CONTRADICTED_EXCLUDED_RATIO = 5, 0.01, 0.1
# A class has stalled if, since its last example, the other gained many examples over several runs, or some over weeks.
_STALL_COUNT_OVER_RUNS, _STALL_MIN_RUN_COUNT, _STALL_COUNT_OVER_DAYS, _STALL_DAYS = 200, 3, 20, 14
_STALL_SAMPLE_SIZE = 2000
_TRAINING_HINT = "`mailfilter train --mailbox ~/Maildir`, or `mailfilter train --ham PATH --spam PATH`"


class Advice(NamedTuple):
    """`topic` is a stable key by which a web page translates `text`. `is_fault` makes the status unhealthy."""

    topic: str
    text: str
    is_fault: bool = False


class Status(NamedTuple):
    """`model_age` is in seconds. The rates are estimates from 0 to 1, or None if there is no reliable estimate.

    `min_false_negative_rate` is the false-negative rate on the spam in the training set.
    `excluded_count` counts the weak labels that are not fitted. `unconfirmed_count` counts the examples that
    apply only to their labeler until a second labeler confirms them.
    """

    ham_count: int
    spam_count: int
    is_trained: bool
    revision: int
    model_age: float | None
    false_positive_rate: float | None
    false_negative_rate: float | None
    min_false_negative_rate: float | None
    excluded_count: int
    unconfirmed_count: int
    quarantine: QuarantineSummary | None
    is_daemon_running: bool
    home: str
    database: str
    advice: list[Advice]

    @property
    def is_healthy(self) -> bool:
        return not any(advice.is_fault for advice in self.advice)


class _LedgerDiagnostics(NamedTuple):
    """Results of inspecting the ledger. Any `data_quality_advice` invalidates the error rate estimates."""

    excluded_count: int = 0
    unconfirmed: UnconfirmedSummary = UnconfirmedSummary()
    data_quality_advice: Sequence[Advice] = ()
    stall_advice: Sequence[Advice] = ()


def get_status(engine: Filter) -> Status:
    settings = engine.settings
    problems, quarantine_summary, digest_warning = [], None, ""
    try:
        engine.sync(_DATABASE_TIMEOUT, apply_settings=False)
    except (MailfilterError, OSError) as error:
        problems.append(str(error))
    try:
        quarantine = Quarantine(settings, _DATABASE_TIMEOUT)
        quarantine_summary = quarantine.get_summary()
        if settings.local_domains:  # otherwise the site sends no digests
            digest_warning = describe_unreachable_recipients(quarantine.list_unnotified_recipients(), settings)
    except MailfilterError as error:
        problems.append(str(error))
    state = engine.model_state()
    metadata = engine.get_model().metadata if state.revision else ModelMetadata()
    diagnostics = _LedgerDiagnostics()
    try:
        with open_existing_ledger(settings, _DATABASE_TIMEOUT) if not problems else nullcontext() as ledger:
            diagnostics = _inspect_ledger(ledger) if ledger else diagnostics
    except MailfilterError as error:
        problems.append(str(error))
    # Unless spam is tagged and delivered, only false negatives ever reach a folder.
    if settings.spam_action != "tag" and metadata.false_negative_rate is None:
        metadata = metadata._replace(min_false_negative_rate=None)
    if diagnostics.data_quality_advice:
        metadata = metadata._replace(false_positive_rate=None, false_negative_rate=None, min_false_negative_rate=None)
    problems.append(check_site_list(settings))
    problems = list(dict.fromkeys(filter(None, [*problems, state.problem, check_free_space(settings.home)])))
    advice = [Advice("storage", problem, is_fault=True) for problem in problems]
    advice = advice or [
        *diagnostics.data_quality_advice,
        *_check_error_rates(metadata),
        *_get_training_advice(metadata, settings),
        *diagnostics.stall_advice,
    ]
    unconfirmed = diagnostics.unconfirmed
    advice += [Advice("outlier-labeler", *warning) for warning in unconfirmed.outlier_warnings]
    if unconfirmed.notice:
        advice.append(Advice("awaiting", unconfirmed.notice))
    if quarantine_summary and quarantine_summary.is_full:
        text = (
            "The quarantine is full, so spam is tagged and delivered. "
            "Run `mailfilter quarantine expire`, or raise quarantine_limit."
        )
        advice.append(Advice("quarantine-full", text))
    if settings.dns_resolver or settings.ip_blocklists or settings.domain_blocklists or settings.trusted_forwarders:
        from mailfilter.authentication.diagnostics import check_dns

        advice += [Advice("dns", f"{item.description} {item.remedy}", item.is_fault) for item in check_dns(settings)]
    if digest_warning:
        advice.append(Advice("no-digest", digest_warning))
    advice = [*_check_outbound_usage(settings), *advice]
    return Status(
        ham_count=metadata.ham_count + unconfirmed.ham_count,
        spam_count=metadata.spam_count + unconfirmed.spam_count,
        is_trained=metadata.is_trained,
        revision=state.revision,
        model_age=max(time.time() - metadata.fitted_at, 0) if state.revision else None,
        false_positive_rate=metadata.false_positive_rate,
        false_negative_rate=metadata.false_negative_rate,
        min_false_negative_rate=metadata.min_false_negative_rate,
        excluded_count=diagnostics.excluded_count,
        unconfirmed_count=unconfirmed.ham_count + unconfirmed.spam_count,
        quarantine=quarantine_summary,
        is_daemon_running=is_daemon_running(settings.home),
        home=str(settings.home),
        database=redact_url(settings.database) if settings.database else "SQLite",
        advice=advice,
    )


def _check_outbound_usage(settings: Settings) -> Iterator[Advice]:
    for usage in list_exceeded_logins(settings.home, time.time()):
        text = (
            f"The login {usage.login} exceeded its outbound_limit of {usage.limit} in the last hour "
            f"(recipients accepted: {usage.recipient_count}, messages deferred: {usage.deferral_count}). "
            "If the account is compromised, change its password. For a bulk sender, raise the limit with a rule."
        )
        yield Advice("outbound-limit", text, is_fault=True)


def _inspect_ledger(ledger: Ledger) -> _LedgerDiagnostics:
    with ledger.database.begin_read():
        excluded_count = sum(ledger.count_rows(spam, ExampleState.EXCLUDED) for spam in (False, True))
        ham, spam = (
            [unpack_stored_excerpt(row.excerpt) for row in ledger.list_recent_rows(label, SAMPLE_SIZE)]
            for label in (False, True)
        )
        artifact = detect_artifact(ham, spam)
        artifact_advice = [Advice("delivery-added", artifact.warning, is_fault=True)] if artifact else []
        return _LedgerDiagnostics(
            excluded_count,
            summarize_unconfirmed(ledger),
            [*artifact_advice, *_check_label_noise(ledger)],
            list(_check_stalled_classes(ledger)),
        )


def _check_label_noise(ledger: Ledger) -> Iterator[Advice]:
    for state, max_ratio in (
        (ExampleState.FITTED, _MAX_CONTRADICTED_FITTED_RATIO),
        (ExampleState.EXCLUDED, _MAX_CONTRADICTED_EXCLUDED_RATIO),
    ):
        contradicted = [
            is_contradicted(row, spam) and row_state == state
            for row_state in {ExampleState.FITTED, state}
            for spam in (False, True)
            for row in ledger.list_recent_margins(spam, RECENT_ROW_COUNT, row_state)
            if row.margin is not None and not row.corrected
        ]
        if sum(contradicted) >= max(_MIN_CONTRADICTED_COUNT, max_ratio * len(contradicted)):
            text = (
                f"Many labels look wrong: the other examples contradict {sum(contradicted)} of {len(contradicted)}. "
                "`mailfilter evaluate` and the review page list them. Train on them again with the correct label, "
                "move spam out of the inboxes, or undo a bad run with `mailfilter forget --source PATH`."
            )
            yield Advice("wrong-labels", text, is_fault=True)
            return


def _check_stalled_classes(ledger: Ledger) -> Iterator[Advice]:
    learned_times = {spam: ledger.list_learned_times(spam, _STALL_SAMPLE_SIZE) for spam in (False, True)}
    for spam, stalled, growing in ((True, "spam", "ham"), (False, "ham", "spam")):
        later_times = [
            learned_at
            for learned_at in learned_times[not spam]
            if learned_times[spam] and learned_at > learned_times[spam][0]
        ]
        spans_many_runs = len(later_times) >= _STALL_COUNT_OVER_RUNS and len(set(later_times)) >= _STALL_MIN_RUN_COUNT
        if spans_many_runs or (
            len(later_times) >= _STALL_COUNT_OVER_DAYS and later_times[0] - learned_times[spam][0] > _STALL_DAYS * 86400
        ):
            remedy = "have users move missed spam to Junk" if spam else "have it read the inboxes and archives"
            text = (
                f"No {stalled} has been learned lately, while {growing} has, and the filter drifts. "
                f"Check with `mailfilter train --mailbox PATH --dry-run` what the nightly run finds, and {remedy}."
            )
            yield Advice(f"{stalled}-stalled", text, is_fault=True)


def _check_error_rates(metadata: ModelMetadata) -> Iterator[Advice]:
    if (
        metadata.ham_count >= _MIN_HAM_COUNT_FOR_FAULT
        and (metadata.false_positive_rate or 0) > _MAX_FALSE_POSITIVE_RATE
    ):
        text = (
            f"The false-positive rate is about {metadata.false_positive_rate:.1%}. "
            "List the misclassified ham with `mailfilter evaluate`, "
            "then train on more mail of that kind, correct the labels, or raise `threshold`."
        )
        yield Advice("ham-lost", text, is_fault=True)
    if (
        metadata.spam_count >= _MIN_SPAM_COUNT_FOR_FAULT
        and (metadata.min_false_negative_rate or 0) > _MAX_FALSE_NEGATIVE_RATE
    ):
        text = (
            f"The filter misses {metadata.min_false_negative_rate:.0%} of the spam that it is trained on. "
            "Have users move spam to Junk instead of deleting it, "
            "and look for wrong labels with `mailfilter evaluate`."
        )
        yield Advice("spam-missed", text, is_fault=True)


def _get_training_advice(metadata: ModelMetadata, settings: Settings) -> list[Advice]:
    counts = {"ham": metadata.ham_count, "spam": metadata.spam_count}
    shortfall = " and ".join(
        f"{_RECOMMENDED_EXAMPLE_COUNT - count} more {name}"
        for name, count in counts.items()
        if count < _RECOMMENDED_EXAMPLE_COUNT
    )
    if not can_classify(metadata, settings.scorer):
        minimum = "one of each class is" if settings.scorer == "bayes" else f"{MIN_EXAMPLE_COUNT} of each class are"
        topic, text = "untrained", f"Nearly all mail passes as unsure until {minimum} learned. Train on {shortfall}"
    elif shortfall:
        topic, text = "few-lessons", f"With so few training examples, much spam passes as unsure. Train on {shortfall}"
    elif (
        metadata.spam_count > _MAX_SPAM_TO_HAM_RATIO * metadata.ham_count and metadata.ham_count < _SUFFICIENT_HAM_COUNT
    ):
        topic = "little-ham"
        text = "There is far more spam than ham, so the filter is conservative and misses more. Train on more ham"
    elif time.time() - metadata.fitted_at > _STALE_DAYS * 86400:
        topic, text = "stale", f"Nothing was learned for over {_STALE_DAYS} days, and mail drifts. Retrain"
    else:
        return []
    return [Advice(topic, f"{text}: {_TRAINING_HINT}.", is_fault=topic == "untrained")]
