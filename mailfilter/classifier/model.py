"""The model: a fixed-size table of weights, word counts and sender history, and its metadata."""

from typing import TYPE_CHECKING

import numpy as np

from mailfilter.classifier.features import FEATURE_COUNT, FULL_VIEW, WORD_FEATURE_COUNT, Features
from mailfilter.classifier.history import SLOT_COUNT, SLOT_SIZE, SenderHistory
from mailfilter.classifier.metadata import ModelMetadata
from mailfilter.text.tokenizer import Tokenizer, TokenizerConfig, get_tokenizer

if TYPE_CHECKING:
    from numpy.typing import NDArray

_HISTORY_OFFSET = FEATURE_COUNT + 2 * WORD_FEATURE_COUNT
TABLE_SIZE = _HISTORY_OFFSET + SLOT_COUNT * SLOT_SIZE


class Model:
    """`table` holds a float32 weight per feature index, a ham and a spam count per word index, and the history."""

    def __init__(self, table: NDArray[np.uint32], metadata: ModelMetadata, dictionary: str) -> None:
        self.table = table
        self.metadata = metadata
        self.tokenizer_config = TokenizerConfig(metadata.segmenter, dictionary)
        self.weights = table[:FEATURE_COUNT].view(np.float32)
        self.word_counts = table[FEATURE_COUNT:_HISTORY_OFFSET].reshape(WORD_FEATURE_COUNT, 2)
        self.sender_history = SenderHistory(table[_HISTORY_OFFSET:].reshape(SLOT_COUNT, SLOT_SIZE))

    @classmethod
    def create_empty(cls, tokenizer_config: TokenizerConfig) -> Model:
        return cls(
            np.zeros(TABLE_SIZE, np.uint32),
            ModelMetadata(segmenter=tokenizer_config.segmenter),
            tokenizer_config.dictionary,
        )

    @property
    def tokenizer(self) -> Tokenizer:
        return get_tokenizer(self.tokenizer_config)

    def update_word_counts(self, features: Features, spam: NDArray[np.bool_], delta: int = 1) -> None:
        """Add the words and senders of `features` to their classes' counts, or subtract them if `delta` is -1."""
        for keys, is_spam in zip(features.history_keys, spam.tolist(), strict=True):
            if keys.sender:
                self.sender_history.update_count(keys.sender, is_spam, delta)
        sizes = features.sizes[:, FULL_VIEW, 0]
        cells = features.get_full_view_word_indices().astype(np.intp) * 2 + spam.repeat(sizes)
        counts = self.word_counts.ravel()
        (np.add if delta > 0 else np.subtract).at(counts, cells, np.uint32(1))
        if delta < 0:
            # Another host's library versions may have segmented the message into words that were never counted.
            counts[cells[counts.view(np.int32)[cells] < 0]] = 0
        metadata, spam_count, spam_words = self.metadata, int(spam.sum()), int(sizes[spam].sum())
        self.metadata = metadata._replace(
            ham_count=metadata.ham_count + delta * (len(spam) - spam_count),
            spam_count=metadata.spam_count + delta * spam_count,
            ham_word_count=max(metadata.ham_word_count + delta * (len(cells) - spam_words), 0),
            spam_word_count=max(metadata.spam_word_count + delta * spam_words, 0),
        )

    def resolve_signals(self, features: Features) -> list[str]:
        """Return the signals of each message, as revised by the sender history."""
        return list(map(self.sender_history.revise_signals, features.signals, features.history_keys, strict=True))

    def clear(self) -> None:
        self.table[:] = 0
        self.metadata = ModelMetadata(segmenter=self.tokenizer_config.segmenter)

    def record_refit(self) -> None:
        self.metadata = self.metadata._replace(
            refit_ham_count=self.metadata.ham_count, refit_spam_count=self.metadata.spam_count, changes_since_refit=0
        )

    def update_vocabulary_size(self) -> None:
        """Recount the word indices that have a nonzero count."""
        vocabulary = int(np.count_nonzero(self.word_counts.view(np.uint64)))
        self.metadata = self.metadata._replace(vocabulary_size=vocabulary)
