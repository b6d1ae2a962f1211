"""Learns one round of examples in a transaction: resolves their labels, fits those that pass screening, stores all."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from mailfilter.classifier.metadata import MIN_EXAMPLE_COUNT, ModelMetadata
from mailfilter.classifier.scoring import can_classify, classify_features, classify_score, compute_scores
from mailfilter.classifier.svm import LabeledBatch, select_examples
from mailfilter.config.settings import Settings
from mailfilter.feedback.recording import has_sole_labeler
from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.ledger.queries import LedgerRow
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.training.examples import ExampleBatch, OutcomeCounter, TrainingExample
from mailfilter.training.forget import expire_excess_rows, remove_from_counts
from mailfilter.training.labels.changes import FolderLabels, LabelChange, resolve_labels
from mailfilter.training.labels.confirmation import find_confirmed_rows
from mailfilter.training.labels.influence import (
    compute_unconfirmed_mask,
    discard_excess_relabels,
    is_opposite_verdict,
    remove_outlier_influence,
    restore_held_out_scores,
)
from mailfilter.training.labels.screening import compute_lenient_mask, compute_strict_mask
from mailfilter.training.labels.votes import select_secondary_votes
from mailfilter.training.refit import (
    MAX_SINGLE_ROUND_SIZE,
    build_labeled_batches,
    compute_held_out_scores,
    extract_packed_features,
    fit_incrementally,
    learn_round,
    refresh_excluded_margins,
    select_replay_sample,
    serialize_scores,
)
from mailfilter.training.transaction import Transaction

# A run smaller than this was selected manually, so its misclassified examples are corrections, not an unbiased sample.
MANUAL_RUN_SIZE_LIMIT = 20
# A run may refit a ledger of up to `_MAX_REFIT_RATIO` times its own size, or up to `_MAX_QUICK_REFIT_SIZE` rows.
_MAX_REFIT_RATIO = 20
_MAX_QUICK_REFIT_SIZE = 1000
# A ledger of up to this many rows is refitted after any run that changes its spam-to-ham ratio by a quarter.
# Learning many examples of one class shifts all margins, so the stored ones would miscalibrate the threshold.
_MAX_REBALANCE_REFIT_SIZE = 5000
# A model with fewer examples of a class than this cannot screen a run of `_LARGE_RUN_RATIO` times its size.
_SMALL_MODEL_CLASS_COUNT, _LARGE_RUN_RATIO = 50, 4
_PRUNE_INTERVAL_ROWS = 1_000_000


@dataclass
class RunStats:
    """Counters accumulated over the rounds of one run.

    `revised_count` counts the fitted rows whose label was changed, removed or strengthened. `is_lenient` is set in
    the first round.
    """

    counts_by_strength: Counter[LabelStrength] = field(default_factory=Counter)
    unfitted_counts: Counter[ExampleState] = field(default_factory=Counter)
    revised_count: int = 0
    is_lenient: bool | None = None


def learn_examples(
    transaction: Transaction,
    settings: Settings,
    batches: Sequence[ExampleBatch],
    run_size: int,
    *,
    is_last_round: bool = True,
    stats: RunStats | None = None,
    folder_labels: FolderLabels | None = None,
) -> OutcomeCounter:
    """Learn one round of `batches` and count the outcomes. `run_size` is the number of examples in all rounds.

    An excluded weak label has no outcome, and is counted in `stats`.
    """
    ledger, metadata, stats = transaction.ledger, transaction.model.metadata, stats or RunStats()
    if stats.is_lenient is None:
        is_small = min(metadata.ham_count, metadata.spam_count) < _SMALL_MODEL_CLASS_COUNT
        is_large_run = run_size >= _LARGE_RUN_RATIO * (metadata.ham_count + metadata.spam_count)
        stats.is_lenient = (is_small and is_large_run) or not metadata.is_trained
    examples = [example for batch in batches for example in batch.examples]
    is_sole_labeler = has_sole_labeler((example.labeler for example in examples), settings, ledger.has_other_labeler)
    changes, strengthened_count = resolve_labels(transaction, examples, is_sole_labeler, folder_labels or {})
    if not is_sole_labeler:
        discard_excess_relabels(transaction, changes)
    stats.revised_count += strengthened_count
    outcomes: OutcomeCounter = Counter({"known": len(examples) - len(changes)})
    rows = _learn_changes(transaction, settings, batches, changes, run_size, is_sole_labeler, stats) if changes else []
    for row in rows:
        if row.state != ExampleState.FITTED:
            stats.unfitted_counts[ExampleState(row.state)] += 1
        if row.state != ExampleState.EXCLUDED:
            stats.counts_by_strength[LabelStrength(row.strength)] += 1
            outcomes[changes[row.identity].outcome] += 1
    if confirmed_rows := find_confirmed_rows(transaction, rows):
        _fit_with_replay(transaction, [], confirmed_rows, confirmed=True)
    ledger.add_locations((example.location_hash, example.identity) for example in examples if example.location_hash)
    expire_excess_rows(transaction, settings.ledger_limit)
    if (
        is_last_round
        and (changes or stats.revised_count)
        and _is_refit_due(transaction.model.metadata, run_size, stats.revised_count)
    ):
        transaction.refit()
    remove_outlier_influence(transaction, rows, is_sole_labeler=is_sole_labeler)
    if run_size < MANUAL_RUN_SIZE_LIMIT:
        _record_manual_feedback(
            transaction,
            settings,
            [example for example in examples if example.is_explicit and not transaction.is_own_mail(example)],
        )
    return +outcomes


def _learn_changes(
    transaction: Transaction,
    settings: Settings,
    batches: Sequence[ExampleBatch],
    changes: dict[bytes, LabelChange],
    run_size: int,
    is_sole_labeler: bool,
    stats: RunStats,
) -> list[LedgerRow]:
    ledger, model = transaction.ledger, transaction.model
    ordered_changes, labeled_batches = _extract_change_features(transaction, batches, changes)
    replaced_identities = [change.example.identity for change in ordered_changes if change.stored_label]
    replaced_rows = ledger.get_rows(replaced_identities)
    remove_from_counts(transaction, replaced_rows)
    ledger.remove_rows(replaced_identities)
    strength = np.array([change.example.strength for change in ordered_changes])
    verdicts: list[str | None] = [None] * len(ordered_changes)
    unconfirmed_mask = np.zeros(len(ordered_changes), np.bool_)
    if model.metadata.ham_count + model.metadata.spam_count:
        content_scores = compute_held_out_scores(model, labeled_batches)
        restore_held_out_scores(content_scores, ordered_changes, replaced_rows)
        margins = content_scores["margin"]
        if model.metadata.is_trained:
            scores = compute_scores(model, [batch.features for batch in labeled_batches], content_scores)
            verdicts = [classify_score(score, settings.threshold).verdict for score in scores]
        unconfirmed_mask = compute_unconfirmed_mask(
            transaction,
            ordered_changes,
            verdicts,
            margins,
            is_sole_labeler=is_sole_labeler,
            is_manual_run=run_size < MANUAL_RUN_SIZE_LIMIT,
        )
        if stats.is_lenient:
            fitted_mask = compute_lenient_mask(labeled_batches, strength, margins) & ~unconfirmed_mask
        else:
            fitted_mask = compute_strict_mask(model, labeled_batches, strength, content_scores) & ~unconfirmed_mask
        has_inferred_labels = bool((strength < LabelStrength.EXPLICIT).any())
        _fit_with_replay(
            transaction,
            select_examples(labeled_batches, fitted_mask),
            refresh_excluded_margins(model, ledger, transaction.mapper) if has_inferred_labels else [],
        )
    else:
        fitted_mask, content_scores = learn_round(model, labeled_batches, strength)
        model.record_refit()
        transaction.is_model_changed = True
    states = np.where(
        unconfirmed_mask, ExampleState.UNCONFIRMED, np.where(fitted_mask, ExampleState.FITTED, ExampleState.EXCLUDED)
    ).tolist()
    stats.revised_count += sum(change.is_relabel for change in ordered_changes)
    return _write_ledger_rows(
        transaction, ordered_changes, states, serialize_scores(content_scores), verdicts, run_size
    )


def _extract_change_features(
    transaction: Transaction, batches: Sequence[ExampleBatch], changes: dict[bytes, LabelChange]
) -> tuple[list[LabelChange], list[LabeledBatch]]:
    """Return `changes` in the order of `batches`, and their features."""
    tokenizer_config, remaining_changes = transaction.model.tokenizer_config, dict(changes)
    ordered_changes: list[LabelChange] = []
    labeled_batches = []
    for batch in batches:
        change_by_example = [remaining_changes.pop(example.identity, None) for example in batch.examples]
        if batch_changes := list(filter(None, change_by_example)):
            if batch.features and batch.tokenizer_config == tokenizer_config:
                features = batch.features.select_messages(
                    np.array([change is not None for change in change_by_example])
                )
            else:
                features = extract_packed_features(
                    tokenizer_config, [change.example.excerpt for change in batch_changes]
                )
            ordered_changes += batch_changes
            labeled_batches.append(LabeledBatch(features, np.array([change.example.spam for change in batch_changes])))
    return ordered_changes, labeled_batches


def _fit_with_replay(
    transaction: Transaction,
    new_batches: list[LabeledBatch],
    accepted_rows: list[LedgerRow],
    *,
    confirmed: bool = False,
) -> None:
    """Fit `new_batches` and the previously unfitted `accepted_rows`, together with a replay sample of earlier rows."""
    model, ledger = transaction.model, transaction.ledger
    transaction.is_model_changed = True
    if new_batches := new_batches + build_labeled_batches(model.tokenizer_config, accepted_rows, transaction.mapper):
        ham_count, spam_count = np.bincount(
            np.concatenate([batch.is_spam for batch in new_batches]), minlength=2
        ).tolist()
        fit_incrementally(
            model,
            new_batches,
            build_labeled_batches(
                model.tokenizer_config, select_replay_sample(ledger, ham_count, spam_count), transaction.mapper
            ),
        )
        ledger.set_state([row.identity for row in accepted_rows], ExampleState.FITTED, confirmed=confirmed)
        model.metadata = model.metadata._replace(
            changes_since_refit=model.metadata.changes_since_refit + ham_count + spam_count
        )


def _write_ledger_rows(
    transaction: Transaction,
    changes: list[LabelChange],
    states: list[int],
    content_scores: list[tuple[float | None, float]],
    verdicts: list[str | None],
    run_size: int,
) -> list[LedgerRow]:
    """Store `changes` as rows. `verdicts` are from before training, or None where there was no trained model."""
    ledger, metadata = transaction.ledger, transaction.model.metadata
    pairs = list(zip(changes, verdicts, strict=True))
    error_mask = [verdict is not None and (verdict == "spam") != change.example.spam for change, verdict in pairs]
    ham_error_mask = list(compress(error_mask, [not change.example.spam for change in changes]))
    is_manual_run = run_size < MANUAL_RUN_SIZE_LIMIT
    # A folder of false positives is as biased a sample as a manual run.
    is_biased = is_manual_run or 2 * sum(ham_error_mask) > len(ham_error_mask)
    # Relabeling much of the ledger at once repairs a bad run, and is as unbiased a sample as that run was.
    is_large = not is_manual_run and 4 * run_size >= metadata.ham_count + metadata.spam_count
    is_repair = is_large and 2 * sum(change.is_relabel for change in changes) > len(changes)
    first_number, now = ledger.get_last_row_number() + 1, ledger.database.get_current_time()
    rows = []
    for index, (change, is_misclassified) in enumerate(zip(changes, error_mask, strict=True)):
        example, is_correction = change.example, change.example.moved
        if example.is_explicit:
            is_correction = not is_repair and (change.is_relabel or (is_misclassified and is_biased))
            if change.is_relabel or is_misclassified or states[index] == ExampleState.UNCONFIRMED:
                transaction.record_feedback(example, True)
        elif states[index] == ExampleState.UNCONFIRMED and example.strength == LabelStrength.IMPLICIT:
            transaction.record_feedback(example, True)
        is_disputed = is_opposite_verdict(verdicts[index], example.spam) and example.labeler != ADMIN_USER
        is_confirmed = is_disputed and len(change.votes) > 1 and states[index] == ExampleState.FITTED
        margin, novelty = content_scores[index]
        rows.append(
            LedgerRow(
                identity=example.identity,
                number=first_number + index,
                state=states[index],
                spam=int(example.spam),
                strength=int(example.strength),
                labeler=example.labeler,
                corrected=int(is_correction),
                confirmed=int(is_confirmed),
                reviewed=0,
                learned_at=now,
                origin=example.origin,
                margin=None if is_repair and states[index] == ExampleState.FITTED else margin,
                novelty=novelty,
                excerpt=example.excerpt,
            )
        )
    ledger.add_rows(rows)
    ledger.set_votes(
        {change.example.identity: select_secondary_votes(change.votes) for change in changes if len(change.votes) > 1}
    )
    if first_number // _PRUNE_INTERVAL_ROWS != (first_number + len(rows)) // _PRUNE_INTERVAL_ROWS:
        ledger.prune()
    return rows


def _record_manual_feedback(transaction: Transaction, settings: Settings, examples: list[TrainingExample]) -> None:
    """Record a correction for each of `examples` that is still misclassified, even if its label was already known.

    A user who trains on a single message expects its verdict to match the label.
    """
    model = transaction.model
    if not examples or not can_classify(model.metadata, settings.scorer):
        return
    if transaction.is_model_changed:
        transaction.finalize_model()
    features = extract_packed_features(model.tokenizer_config, [example.excerpt for example in examples])
    for example, verdict in zip(
        examples, classify_features(model, features, settings.scorer, settings.threshold), strict=True
    ):
        if verdict.verdict != ("spam" if example.spam else "ham"):
            transaction.record_feedback(example, True)


def _is_refit_due(metadata: ModelMetadata, run_size: int, revised_count: int) -> bool:
    """Return whether the ledger has changed enough since the last refit, and `run_size` justifies the cost of one."""
    example_count = metadata.ham_count + metadata.spam_count
    if not metadata.is_trained:
        return False
    balance_shift = (
        (metadata.refit_ham_count + 1) * metadata.spam_count / ((metadata.refit_spam_count + 1) * metadata.ham_count)
    )
    if example_count > max(_MAX_QUICK_REFIT_SIZE, _MAX_REFIT_RATIO * run_size):
        return example_count <= _MAX_REBALANCE_REFIT_SIZE and not 0.8 < balance_shift < 1.25
    return (
        min(metadata.refit_ham_count, metadata.refit_spam_count) < MIN_EXAMPLE_COUNT
        or not 0.5 < balance_shift < 2
        or 10 * revised_count > example_count
        or (example_count <= MAX_SINGLE_ROUND_SIZE and 3 * metadata.changes_since_refit >= example_count)
    )
