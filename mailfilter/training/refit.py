"""Fits the model to ledger rows, from scratch or incrementally with replay, in rounds of bounded size; calibrates it.

Raises DamagedError if a stored excerpt cannot be unpacked.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, compress
from typing import TYPE_CHECKING, Any

import numpy as np

from mailfilter.classifier.calibration import SAMPLE_SIZE, HeldOutExample, calibrate_metadata
from mailfilter.classifier.features import MAX_BATCH_SIZE, Features, extract_features
from mailfilter.classifier.history import compute_history_keys
from mailfilter.classifier.margins import create_missing_scores, score_content
from mailfilter.classifier.model import Model
from mailfilter.classifier.svm import LabeledBatch, SvmSolver, select_examples
from mailfilter.errors import DamagedError
from mailfilter.extraction import add_missing_reputation
from mailfilter.message.excerpt import Excerpt, unpack_excerpt
from mailfilter.store.ledger.queries import Ledger, LedgerRow, StoredMargin, is_explicit_correction
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.text.tokenizer import TokenizerConfig, get_tokenizer
from mailfilter.training.labels.outliers import find_uncalibrated_numbers
from mailfilter.training.labels.screening import compute_leave_one_out_mask, compute_lenient_mask, compute_strict_mask

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from mailfilter.classifier.margins import ContentScores

# The built-in `map`, or a parallel equivalent that reports progress.
type Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

# Up to this many examples are fitted in one round. Larger sets use rounds of `ROUND_SIZE`, to bound memory use.
MAX_SINGLE_ROUND_SIZE = 20_000
ROUND_SIZE = 8000
# Replay and review use this many of the newest rows of each class.
RECENT_ROW_COUNT = 10_000
# A label is suspect if ham has a higher held-out margin than the first, or spam a lower one than the second.
_SUSPECT_HAM_MARGIN, _SUSPECT_SPAM_MARGIN = 0.55, -0.5
# Fewer new examples than this are fitted locally, which preserves the margins of other mail.
_LOCAL_FIT_LIMIT = 20
# Number of the newest excluded rows of each class that are scored again.
_RESCORED_ROW_COUNT = 250


def unpack_stored_excerpt(packed: bytes) -> Excerpt:
    try:
        return add_missing_reputation(unpack_excerpt(packed))
    except ValueError:
        raise DamagedError("a message in the ledger is damaged; use `mailfilter restore --force`") from None


def extract_packed_features(tokenizer_config: TokenizerConfig, packed: Sequence[bytes]) -> Features:
    return extract_features([unpack_stored_excerpt(excerpt) for excerpt in packed], get_tokenizer(tokenizer_config))


def build_labeled_batches(
    tokenizer_config: TokenizerConfig, rows: Sequence[LedgerRow], mapper: Mapper = map
) -> list[LabeledBatch]:
    groups = list(batched(rows, MAX_BATCH_SIZE, strict=False))
    features = mapper(
        partial(extract_packed_features, tokenizer_config), [[row.excerpt for row in group] for group in groups]
    )
    labels = (np.array([row.spam for row in group], np.bool_) for group in groups)
    return [LabeledBatch(*pair) for pair in zip(features, labels, strict=True)]


def count_rounds(example_count: int) -> int:
    return math.ceil(example_count / (ROUND_SIZE if example_count > MAX_SINGLE_ROUND_SIZE else MAX_SINGLE_ROUND_SIZE))


def get_round_slice[T](items: Sequence[T], round_index: int, round_count: int) -> Sequence[T]:
    return items[len(items) * round_index // round_count : len(items) * (round_index + 1) // round_count]


def iter_ledger_rounds(ledger: Ledger) -> Iterator[list[LedgerRow]]:
    """Yield all fitted rows in rounds, oldest first, with both classes spread evenly over the rounds."""
    ham_numbers, spam_numbers = ledger.list_row_numbers(False), ledger.list_row_numbers(True)
    round_count = count_rounds(len(ham_numbers) + len(spam_numbers))
    for round_index in range(round_count):
        ham_rows = ledger.get_rows_by_number(False, get_round_slice(ham_numbers, round_index, round_count))
        yield ham_rows + ledger.get_rows_by_number(True, get_round_slice(spam_numbers, round_index, round_count))


def refit_model(model: Model, ledger: Ledger, mapper: Mapper) -> None:
    """Fit `model` from scratch, excluding the weak labels that the rest of `ledger` contradicts."""
    model.clear()
    for rows in iter_ledger_rounds(ledger):
        batches = build_labeled_batches(model.tokenizer_config, rows, mapper)
        fitted_mask, held_out_scores = learn_round(model, batches, np.array([row.strength for row in rows]))
        ledger.set_content_scores(rows, serialize_scores(held_out_scores))
        ledger.set_state([row.identity for row in compress(rows, ~fitted_mask)], ExampleState.EXCLUDED)
    refresh_excluded_margins(model, ledger, mapper)
    model.record_refit()


def learn_round(
    model: Model, batches: Sequence[LabeledBatch], strength: NDArray[np.intp]
) -> tuple[NDArray[np.bool_], ContentScores]:
    """Fit the examples that pass screening. Return their mask and the held-out scores of all examples.

    `strength` and both results have shape (n_examples,). A score is NaN if no trained model was available.
    """
    if model.metadata.ham_count + model.metadata.spam_count:
        held_out_scores = compute_held_out_scores(model, batches)
        fitted_mask = compute_lenient_mask(batches, strength, held_out_scores["margin"])
        fit_incrementally(model, select_examples(batches, fitted_mask))
        return fitted_mask, held_out_scores
    fitted_mask = compute_leave_one_out_mask(model, batches, strength)
    held_out_scores = create_missing_scores(len(fitted_mask))
    fitted_batches = select_examples(batches, fitted_mask)
    for batch in fitted_batches:
        model.update_word_counts(*batch)
    if model.metadata.is_trained:
        held_out_scores[fitted_mask] = SvmSolver(model, fitted_batches).fit_from_scratch()
        held_out_scores[~fitted_mask] = compute_held_out_scores(model, select_examples(batches, ~fitted_mask))
    return fitted_mask, held_out_scores


def fit_incrementally(model: Model, batches: Sequence[LabeledBatch], replayed: Sequence[LabeledBatch] = ()) -> None:
    """Add `batches` to the word counts, then fit the weights to them and to `replayed`, which is already counted."""
    for batch in batches:
        model.update_word_counts(*batch)
    if model.metadata.is_trained and batches:
        solver, new_count = SvmSolver(model, [*batches, *replayed]), sum(len(batch.is_spam) for batch in batches)
        if new_count < _LOCAL_FIT_LIMIT:
            solver.fit_locally(new_count)
        else:
            solver.fit_incrementally()


def refresh_excluded_margins(model: Model, ledger: Ledger, mapper: Mapper) -> list[LedgerRow]:
    """Recompute the margins of the newest excluded rows. Return the rows that now pass strict screening."""
    rows = [
        row
        for spam in (False, True)
        for row in ledger.list_recent_rows(spam, _RESCORED_ROW_COUNT, ExampleState.EXCLUDED)
    ]
    if not rows or not model.metadata.is_trained:
        return []
    batches = build_labeled_batches(model.tokenizer_config, rows, mapper)
    held_out_scores = compute_held_out_scores(model, batches)
    ledger.set_content_scores(rows, serialize_scores(held_out_scores))
    # Screen all rows as WEAK. Otherwise the rows that a refit excluded would soon be accepted again.
    strength = np.full(len(rows), LabelStrength.WEAK)
    return list(compress(rows, compute_strict_mask(model, batches, strength, held_out_scores)))


def compute_held_out_scores(model: Model, batches: Sequence[LabeledBatch]) -> ContentScores:
    if not model.metadata.is_trained or not batches:
        return create_missing_scores(sum(len(batch.is_spam) for batch in batches))
    return np.concatenate([score_content(model, batch.features) for batch in batches])


def serialize_scores(scores: ContentScores) -> list[tuple[float | None, float]]:
    """Return each margin and novelty as the ledger stores them."""
    return [(None, 0.0) if math.isnan(margin) else (margin, novelty) for margin, novelty in scores.tolist()]


def is_contradicted(row: StoredMargin, spam: bool) -> bool:
    """Return whether the held-out margin of `row` contradicts the label `spam`, and the admin has not reviewed it."""
    if row.margin is None or row.reviewed:
        return False
    return row.margin < _SUSPECT_SPAM_MARGIN if spam else row.margin > _SUSPECT_HAM_MARGIN


def select_replay_sample(ledger: Ledger, ham_count: int, spam_count: int) -> list[LedgerRow]:
    """Select earlier rows to fit with `ham_count` and `spam_count` new examples, so that imbalance causes no bias.

    Half of the sample has the smallest functional margins, and half is random. Corrections and contradicted labels
    are fitted once and never replayed, since they would be among the hardest examples in every run.
    """
    sample: list[LedgerRow] = []
    for label, same_class_count, other_class_count in ((False, ham_count, spam_count), (True, spam_count, ham_count)):
        candidates = [
            row
            for row in ledger.list_recent_margins(label, RECENT_ROW_COUNT)
            if not (is_explicit_correction(row) or is_contradicted(row, label))
        ]
        balancing_count = max(other_class_count - 4 * same_class_count, 0) // 2
        sample_size = min(
            len(candidates),
            (200 if ham_count + spam_count < _LOCAL_FIT_LIMIT else 100)
            + min(max(other_class_count, same_class_count // 2), 500)
            + balancing_count,
            ROUND_SIZE // 2,
        )
        sign = 1 if label else -1
        by_margin = sorted((sign * row.margin, row.number) for row in candidates if row.margin is not None)
        numbers = {number for _, number in by_margin[: sample_size // 2]}
        remaining_numbers = [row.number for row in candidates if row.number not in numbers]
        numbers.update(
            random.Random(ledger.get_last_row_number()).sample(remaining_numbers, sample_size - len(numbers))
        )
        sample += ledger.get_rows_by_number(label, sorted(numbers))
    return sample


def calibrate_model(model: Model, ledger: Ledger) -> None:
    rows = [row for spam in (False, True) for row in _load_calibration_rows(ledger, spam)]
    model.metadata = calibrate_metadata(model.metadata, [build_held_out_example(model, row) for row in rows])


def build_held_out_example(model: Model, row: LedgerRow) -> HeldOutExample:
    excerpt, is_spam = unpack_stored_excerpt(row.excerpt), bool(row.spam)
    signals = model.sender_history.revise_signals(
        excerpt.signals, compute_history_keys(excerpt), is_spam if row.state == ExampleState.FITTED else None
    )
    # Reading spam in Junk is deliberate enough, unless a filter is known to have put it there.
    is_weak = row.strength < (LabelStrength.WEAK_READ if is_spam else LabelStrength.IMPLICIT)
    # Release 1.0.0 stored neither flags nor signals, nor the sender apart from the header.
    has_signals = bool(excerpt.flags or excerpt.sender)
    is_explicit = row.strength == LabelStrength.EXPLICIT
    return HeldOutExample(row.margin or 0, row.novelty, signals if has_signals else None, is_spam, is_weak, is_explicit)


def _load_calibration_rows(ledger: Ledger, spam: bool) -> list[LedgerRow]:
    """Load the newest rows of one class that have a margin, oldest first.

    Unfitted rows are included, or ham would look safer than it is. Corrections are not, since they are a biased sample.
    """
    states = ExampleState.FITTED, ExampleState.EXCLUDED, ExampleState.UNCONFIRMED
    omitted_numbers = find_uncalibrated_numbers(ledger, spam)
    candidates = sorted(
        (row.number, state)
        for state in states
        for row in ledger.list_recent_margins(spam, RECENT_ROW_COUNT, state)
        if row.margin is not None and not is_explicit_correction(row) and row.number not in omitted_numbers
    )[-SAMPLE_SIZE:]
    rows = [
        row
        for state in states
        for row in ledger.get_rows_by_number(spam, [number for number, other in candidates if other == state], state)
    ]
    return sorted(rows, key=lambda row: row.number)
