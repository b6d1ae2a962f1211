"""Measures both scorers by cross-validation: each message is scored by a model that was trained without it.

The models are fitted and calibrated as in `train`, but in memory. Nothing stored is changed. Raises MailfilterError
if either class has fewer than `MIN_EXAMPLE_COUNT` examples.
"""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mailfilter.classifier.calibration import SAMPLE_SIZE, HeldOutExample, calibrate_metadata
from mailfilter.classifier.history import HistoryKeys
from mailfilter.classifier.model import Model
from mailfilter.classifier.scoring import SPAM_SCORE, classify_features
from mailfilter.classifier.svm import FOLD_COUNT, LabeledBatch
from mailfilter.concurrency.progress import map_with_progress
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.store.ledger.queries import Ledger, open_existing_ledger
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.text.tokenizer import TokenizerConfig
from mailfilter.training import artifacts, refit
from mailfilter.training.ingest.reader import ExampleReader
from mailfilter.training.ingest.spool import Spool
from mailfilter.training.ingest.tasks import WarningCallback
from mailfilter.training.tokenizer_settings import has_tokenizer_changed, load_tokenizer_config

if TYPE_CHECKING:
    from numpy.typing import NDArray

SCORERS = ("default", "bayes")
MIN_EXAMPLE_COUNT = 10
MAX_SUSPECT_COUNT = 20
_THRESHOLDS = (0.1, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 10.0, 15.0)
_DATABASE_TIMEOUT = 30


class EvaluationRound(NamedTuple):
    """`sources` and `excerpts` have an item for each message of the batches."""

    batches: list[LabeledBatch]
    sources: list[str]
    excerpts: list[bytes]


class SuspectLabel(NamedTuple):
    label: str
    score: float
    subject: str
    source: str


class ErrorRates(NamedTuple):
    """Error rates (from 0 to 1) and counts at one threshold."""

    threshold: float
    false_positive_rate: float
    false_negative_rate: float
    false_positive_count: int
    false_negative_count: int


class ScoreDistribution(NamedTuple):
    """One scorer's scores for each class, in ascending order."""

    ham: NDArray[np.float64]
    spam: NDArray[np.float64]

    def compute_error_rates(self, threshold: float) -> ErrorRates:
        false_positives, false_negatives = int((self.ham >= threshold).sum()), int((self.spam < threshold).sum())
        return ErrorRates(
            threshold,
            false_positives / len(self.ham),
            false_negatives / len(self.spam),
            false_positives,
            false_negatives,
        )

    def compute_threshold_table(self, site_threshold: float) -> list[ErrorRates]:
        """Compute the error rates at the standard thresholds and at `site_threshold`."""
        return [self.compute_error_rates(threshold) for threshold in sorted({*_THRESHOLDS, site_threshold})]

    def compute_ranking_error(self) -> float:
        """Compute 1 - AUC: the fraction of (ham, spam) pairs that are ranked in the wrong order. A tie counts half."""
        lower_ham_counts = (self.ham.searchsorted(self.spam, "left") + self.ham.searchsorted(self.spam, "right")) / 2
        return float(1 - lower_ham_counts.mean() / len(self.ham))


class Evaluation(NamedTuple):
    """`warnings` give the reasons why the results may be optimistic.

    If `has_biased_spam`, the false-negative rates are only lower bounds.
    """

    scores: dict[str, ScoreDistribution]
    suspects: list[SuspectLabel]
    warnings: list[str]
    has_biased_spam: bool = False


def evaluate_ledger(engine: Filter) -> Evaluation:
    tokenizer_config = _get_tokenizer_config(engine)
    with open_existing_ledger(engine.settings, _DATABASE_TIMEOUT) as ledger:
        if ledger is None:
            raise MailfilterError("nothing is learned yet; train first, or give --ham and --spam")
        with ledger.database.begin_read():
            evaluation = _run_cross_validation(lambda: _iter_ledger_rounds(ledger, tokenizer_config), tokenizer_config)
            if excluded_count := sum(ledger.count_rows(spam, ExampleState.EXCLUDED) for spam in (False, True)):
                evaluation.warnings.append(
                    f"{excluded_count} doubtful messages that no user has labelled are excluded from these figures, "
                    "so error rates on new mail will be higher."
                )
            recent_spam = ledger.list_recent_margins(True, SAMPLE_SIZE)
            if 10 * sum(row.strength < LabelStrength.EXPLICIT for row in recent_spam) > len(recent_spam):
                evaluation.warnings.append(
                    "The false-negative rates are lower bounds: spam labels come from folders, "
                    "and much missed spam is never moved to Junk."
                )
                return evaluation._replace(has_biased_spam=True)
            return evaluation


def evaluate_folders(engine: Filter, ham: Sequence[str], spam: Sequence[str], warn: WarningCallback) -> Evaluation:
    home, tokenizer_config = engine.settings.home, _get_tokenizer_config(engine)
    reader = ExampleReader(engine.settings, tokenizer_config, ham, spam)
    with Spool(home if home.is_dir() else Path(tempfile.gettempdir())) as spool:
        reader.fill_spools(spool, spool, None, warn)
        return _run_cross_validation(lambda: _iter_folder_rounds(reader, spool, warn), tokenizer_config)


def _get_tokenizer_config(engine: Filter) -> TokenizerConfig:
    """Return the tokenizer configuration that the next training run would use."""
    configured = load_tokenizer_config(engine.settings)
    return (
        configured if has_tokenizer_changed(engine.settings.home, configured) else engine.get_model().tokenizer_config
    )


def _iter_ledger_rounds(ledger: Ledger, tokenizer_config: TokenizerConfig) -> Iterator[EvaluationRound]:
    for rows in refit.iter_ledger_rounds(ledger):
        sources = [os.fsdecode(row.origin) for row in rows]
        yield EvaluationRound(
            refit.build_labeled_batches(tokenizer_config, rows, map_with_progress),
            sources,
            [row.excerpt for row in rows],
        )


def _iter_folder_rounds(reader: ExampleReader, spool: Spool, warn: WarningCallback) -> Iterator[EvaluationRound]:
    """Yield the rounds of `spool` without duplicates, which would leak from the training folds into the test fold."""
    seen_identities: set[bytes] = set()
    for folder_batches in reader.iter_rounds(spool, warn):
        evaluation_round = EvaluationRound([], [], [])
        for _, (examples, features, _), sources in folder_batches:
            unique_mask = []
            for example, source in zip(examples, sources, strict=True):
                unique_mask.append(example.identity not in seen_identities)
                seen_identities.add(example.identity)
                if unique_mask[-1]:
                    evaluation_round.sources.append(source)
                    evaluation_round.excerpts.append(example.excerpt)
            if features and any(unique_mask):
                evaluation_round.batches.append(
                    LabeledBatch(
                        features.select_messages(np.array(unique_mask)), np.full(sum(unique_mask), examples[0].spam)
                    )
                )
        if evaluation_round.batches:
            yield evaluation_round


def _run_cross_validation(
    iter_rounds: Callable[[], Iterable[EvaluationRound]], tokenizer_config: TokenizerConfig
) -> Evaluation:
    """Cross-validate both scorers. Each call of `iter_rounds` must yield the same mail.

    Suspect labels are selected by the default scorer.
    """
    models, only_round = _train_fold_models(iter_rounds(), tokenizer_config)
    labels, suspects = [], list[SuspectLabel]()
    scores: dict[str, list[NDArray[np.float64]]] = {name: [] for name in SCORERS}
    samples: tuple[list[bytes], list[bytes]] = ([], [])
    for evaluation_round in [only_round] if only_round else iter_rounds():
        labels.append(np.concatenate([batch.is_spam for batch in evaluation_round.batches]))
        for name, round_scores in scores.items():
            round_scores.append(
                np.concatenate([_score_held_out(models, name, *pair) for pair in _assign_folds(evaluation_round)])
            )
        suspects += _find_suspect_labels(evaluation_round, labels[-1], scores["default"][-1])
        for label, sample in enumerate(samples):
            sample[:] = [*sample, *compress(evaluation_round.excerpts, labels[-1] == label)][-artifacts.SAMPLE_SIZE :]
    artifact = artifacts.detect_artifact(
        *[[refit.unpack_stored_excerpt(packed) for packed in sample] for sample in samples]
    )
    spam = np.concatenate(labels)
    all_scores = {name: np.concatenate(round_scores) for name, round_scores in scores.items()}
    distributions = {
        name: ScoreDistribution(np.sort(values[~spam]), np.sort(values[spam])) for name, values in all_scores.items()
    }
    return Evaluation(
        distributions,
        sorted(suspects, key=lambda suspect: -abs(suspect.score))[:MAX_SUSPECT_COUNT],
        [artifact.warning] if artifact else [],
    )


def _assign_folds(evaluation_round: EvaluationRound) -> Iterator[tuple[LabeledBatch, NDArray[np.intp]]]:
    """Yield each batch with its messages' fold indices, assigned round-robin within each class (stratified)."""
    class_counts = np.zeros(2, np.intp)
    for batch in evaluation_round.batches:
        class_ranks = np.where(
            batch.is_spam, batch.is_spam.cumsum() + class_counts[1], (~batch.is_spam).cumsum() + class_counts[0]
        )
        class_counts += np.bincount(batch.is_spam, minlength=2)
        yield batch, class_ranks % FOLD_COUNT


def _train_fold_models(
    rounds: Iterable[EvaluationRound], tokenizer_config: TokenizerConfig
) -> tuple[list[Model], EvaluationRound | None]:
    """Return a model for each fold and, if there was only one round, that round, to avoid reading it again."""
    models = [Model.create_empty(tokenizer_config) for _ in range(FOLD_COUNT)]
    held_out: list[list[tuple[float, float, str, HistoryKeys, bool]]] = [[] for _ in models]
    only_round = None
    for round_index, evaluation_round in enumerate(rounds):
        only_round = None if round_index else evaluation_round
        for fold, model in enumerate(models):
            training_masks = [(batch, folds != fold) for batch, folds in _assign_folds(evaluation_round)]
            batches = [
                LabeledBatch(features.select_messages(mask), spam[mask])
                for (features, spam), mask in training_masks
                if mask.any()
            ]
            if batches:
                strength = np.full(sum(len(batch.is_spam) for batch in batches), LabelStrength.EXPLICIT)
                scores = refit.learn_round(model, batches, strength)[1]
                margins, novelties = scores["margin"].tolist(), scores["novelty"].tolist()
                signals = [signals for batch in batches for signals in batch.features.signals]
                history_keys = [keys for batch in batches for keys in batch.features.history_keys]
                labels = np.concatenate([batch.is_spam for batch in batches]).tolist()
                held_out[fold] += zip(margins, novelties, signals, history_keys, labels, strict=True)
    ham = sum(model.metadata.ham_count for model in models) // (FOLD_COUNT - 1)
    spam = sum(model.metadata.spam_count for model in models) // (FOLD_COUNT - 1)
    if min(ham, spam) < MIN_EXAMPLE_COUNT:
        raise MailfilterError(
            f"evaluating needs {MIN_EXAMPLE_COUNT} ham and {MIN_EXAMPLE_COUNT} spam, and there are {ham} and {spam}"
        )
    for model, rows in zip(models, held_out, strict=True):
        examples = [
            HeldOutExample(margin, novelty, model.sender_history.revise_signals(signals, keys, is_spam), is_spam)
            for label in (False, True)
            for margin, novelty, signals, keys, is_spam in [
                row for row in rows if row[-1] == label and not math.isnan(row[0])
            ][-SAMPLE_SIZE:]
        ]
        model.metadata = calibrate_metadata(model.metadata, examples)
        model.update_vocabulary_size()
    return models, only_round


def _score_held_out(
    models: list[Model], scorer: str, batch: LabeledBatch, folds: NDArray[np.intp]
) -> NDArray[np.float64]:
    scores = np.zeros(len(folds))
    for fold in np.unique(folds).tolist():
        verdicts = classify_features(models[fold], batch.features.select_messages(folds == fold), scorer, SPAM_SCORE)
        scores[folds == fold] = [verdict.score for verdict in verdicts]
    return scores


def _find_suspect_labels(
    evaluation_round: EvaluationRound, spam: NDArray[np.bool_], scores: NDArray[np.float64]
) -> Iterator[SuspectLabel]:
    """Yield the examples whose scores contradict their labels most strongly."""
    disagreement = np.where(spam, -scores, scores)
    for index in np.argsort(-disagreement)[:MAX_SUSPECT_COUNT].tolist():
        if disagreement[index] > 0:
            subject = refit.unpack_stored_excerpt(evaluation_round.excerpts[index]).subject
            yield SuspectLabel(
                "spam" if spam[index] else "ham", float(scores[index]), subject, evaluation_round.sources[index]
            )
