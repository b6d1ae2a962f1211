"""Looks up words in the model, and finds the most discriminative ones.

The model stores only hashes, so the words are recovered from the ledger. Raises MailfilterError if that is missing.
"""

import random
from itertools import batched

import numpy as np

from mailfilter.classifier.explanation import WordStatistics, get_word_statistics
from mailfilter.classifier.features import MAX_BATCH_SIZE, compute_word_indices, join_text_fields
from mailfilter.classifier.margins import compute_log_odds
from mailfilter.classifier.model import Model
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.store.ledger.queries import Ledger, open_existing_ledger
from mailfilter.text.folding import fold_text
from mailfilter.training.refit import unpack_stored_excerpt

_DATABASE_TIMEOUT = 30


def look_up_words(model: Model, text: str) -> list[WordStatistics]:
    """Look up `text` as one word if the model knows it, since jieba segments by context, or else token by token."""
    words = model.tokenizer.tokenize(text)
    if "".join(words) == fold_text(text) and words:
        (statistics,) = get_word_statistics(model, ["".join(words)])
        if statistics.ham_count or statistics.spam_count:
            return [statistics]
    return get_word_statistics(model, words)


def find_top_words(engine: Filter, count: int) -> list[WordStatistics]:
    """Return the `count` most discriminative words of spam, followed by those of ham."""
    with open_existing_ledger(engine.settings, _DATABASE_TIMEOUT) as ledger:
        if ledger is None:
            raise MailfilterError("--top finds its words in the ledger, which is missing")
        return [
            statistics
            for spam in (True, False)
            for statistics in _find_top_class_words(engine.get_model(), ledger, spam, count)
        ]


def _find_top_class_words(model: Model, ledger: Ledger, spam: bool, count: int) -> list[WordStatistics]:
    used_indices = model.word_counts[:, int(spam)].nonzero()[0].astype(np.uint32)
    log_odds = compute_log_odds(model, used_indices) * np.float32(1 if spam else -1)
    top_ranks = np.argsort(-log_odds, kind="stable")[:count]
    top_indices = used_indices[top_ranks[log_odds[top_ranks] > 0]].tolist()
    words_by_index: dict[int, str] = {}
    # Discriminative words are frequent, so a small random sample of the class contains them all.
    row_numbers = ledger.list_row_numbers(spam)
    random.Random(0).shuffle(row_numbers)
    for chunk in batched(row_numbers, MAX_BATCH_SIZE, strict=False):
        rows = ledger.get_rows_by_number(spam, chunk)
        words = [
            word
            for row in rows
            for word in model.tokenizer.tokenize(join_text_fields(unpack_stored_excerpt(row.excerpt)))
        ]
        word_indices = compute_word_indices(words)
        for position in np.isin(word_indices, top_indices).nonzero()[0].tolist():
            words_by_index.setdefault(int(word_indices[position]), words[position])
        if len(words_by_index) == len(top_indices):
            break
    return get_word_statistics(
        model, [words_by_index[feature_index] for feature_index in top_indices if feature_index in words_by_index]
    )
