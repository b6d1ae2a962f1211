"""Finds the unconfirmed examples that a second user, or the admin, has confirmed by labeling similar mail alike.

Spam is confirmed by spam from the same sender or, unless its sender is established, by spam with similar words.
Ham is confirmed only by ham from the same sender, which must be authenticated or else have similar words.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from mailfilter.classifier.features import FULL_VIEW, WORD_FEATURE_COUNT, WORD_GROUP, sum_segments
from mailfilter.classifier.signals.table import AUTHENTICATED_SIGNALS
from mailfilter.feedback.senders import extract_sender, is_established
from mailfilter.store.ledger.queries import LedgerRow
from mailfilter.store.ledger.schema import ExampleState
from mailfilter.training.labels.votes import is_deliberate
from mailfilter.training.refit import build_labeled_batches, unpack_stored_excerpt
from mailfilter.training.transaction import Transaction

# Only this many of the newest examples are compared, since the comparison is quadratic.
_MAX_COMPARED_COUNT = 500
# Two messages are similar if their word sets satisfy len(a & b) / len(a | b) > this value.
_MIN_JACCARD_SIMILARITY = 0.5


def find_confirmed_rows(transaction: Transaction, new_rows: Sequence[LedgerRow]) -> list[LedgerRow]:
    """Return the unconfirmed rows that match another labeler's row. Compare only pairs with a row of `new_rows`."""
    candidates = [row for row in new_rows if row.state != ExampleState.EXCLUDED and is_deliberate(row)]
    return [
        row
        for spam in (False, True)
        if (class_rows := [row for row in candidates if row.spam == spam])
        for row in _find_confirmed_in_class(transaction, class_rows[-_MAX_COMPARED_COUNT:], spam)
    ]


def _find_confirmed_in_class(transaction: Transaction, new_rows: Sequence[LedgerRow], spam: bool) -> list[LedgerRow]:
    unconfirmed_rows = transaction.ledger.list_recent_rows(spam, _MAX_COMPARED_COUNT, ExampleState.UNCONFIRMED)
    rows = [*new_rows, *unconfirmed_rows]
    if not unconfirmed_rows or len({row.labeler for row in rows}) < 2:
        return []
    labelers = np.array([row.labeler for row in rows], object)
    excerpts = [unpack_stored_excerpt(row.excerpt) for row in rows]
    senders = np.array(list(map(extract_sender, excerpts)), object)
    batches = build_labeled_batches(transaction.model.tokenizer_config, rows)
    signals = [names.split() for batch in batches for names in transaction.model.resolve_signals(batch.features)]
    authenticated = np.array([not AUTHENTICATED_SIGNALS.isdisjoint(names) for names in signals])
    established = np.array(list(map(is_established, signals)))
    word_indices = np.concatenate([batch.features.get_full_view_word_indices() for batch in batches])
    word_counts = np.concatenate([batch.features.sizes[:, FULL_VIEW, WORD_GROUP] for batch in batches])
    word_indicator = np.zeros(WORD_FEATURE_COUNT, np.float32)
    confirmed_mask = np.zeros(len(rows), np.bool_)
    for index, row_words in enumerate(np.split(word_indices, word_counts.cumsum())[: len(new_rows)]):
        other_labeler = labelers != labelers[index]
        same_sender = (senders == senders[index]) & (authenticated == authenticated[index]) & bool(senders[index])
        if not (other_labeler & (same_sender | spam)).any():
            continue
        word_indicator[row_words] = 1
        intersection_sizes = sum_segments(word_indicator.take(word_indices), word_counts)
        word_indicator[row_words] = 0
        similar = intersection_sizes > _MIN_JACCARD_SIMILARITY * (word_counts + len(row_words) - intersection_sizes)
        if spam:
            confirmed_mask |= other_labeler & (same_sender | (similar & ~established))
            confirmed_mask[index] |= (other_labeler & (same_sender | (similar & ~established[index]))).any()
        else:
            matches = other_labeler & same_sender & (similar | authenticated)
            confirmed_mask |= matches
            confirmed_mask[index] |= matches.any()
    confirmed_identities = {row.identity for row in compress(rows, confirmed_mask)}
    return [row for row in unconfirmed_rows if row.identity in confirmed_identities]
