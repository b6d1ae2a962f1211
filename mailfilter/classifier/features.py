"""Feature hashing: maps excerpts to indices of the model's weight vector, vectorized over a batch.

A message's features do not depend on the others in its batch. Any change to the output of this module or of the
tokenizer needs a new FEATURE_VERSION, so that stored models are refitted.
"""

from collections.abc import Sequence
from itertools import batched, compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mailfilter.classifier.history import HistoryKeys, compute_history_keys
from mailfilter.message.excerpt import Excerpt
from mailfilter.message.parsed import ParsedMessage
from mailfilter.text.tokenizer import Tokenizer
from mailfilter.text.words import WORD_SEPARATOR_TABLE

if TYPE_CHECKING:
    from numpy.typing import NDArray

    FeatureIndices = NDArray[np.uint32]
    IntArray = NDArray[np.intp]
    FloatArray = NDArray[np.float32]

FEATURE_VERSION = 3
MAX_TRIGRAM_TEXT_SIZE = 1200
MAX_TRIGRAM_HEADER_SIZE = 1500
PREFIX_SIZE = 300
# Each message has two views: the full text, and a prefix of it, which appended padding cannot dilute.
VIEWS = FULL_VIEW, PREFIX_VIEW = 0, 1
# A sort key has 32 bits: the message's index in the batch, the view, then the feature index.
MAX_BATCH_SIZE = 256


class FeatureGroup(NamedTuple):
    """A type of feature, with `size` consecutive indices and a relative `weight` in the normalized feature vector."""

    name: str
    size: int
    weight: float
    # Whether the features are byte trigrams rather than words.
    uses_trigrams: bool
    # Whether the prefix view has separate features in this group. Otherwise it shares those of the full view.
    has_prefix_view: bool


_TRIGRAM_BITS = 19
FEATURE_GROUPS = (
    FeatureGroup("words", 1 << 21, 0.6, uses_trigrams=False, has_prefix_view=True),
    FeatureGroup("markup", 1 << 18, 0.3, uses_trigrams=False, has_prefix_view=False),
    FeatureGroup("links", 1 << 18, 0.3, uses_trigrams=False, has_prefix_view=False),
    FeatureGroup("text", 1 << _TRIGRAM_BITS, 1.0, uses_trigrams=True, has_prefix_view=True),
    FeatureGroup("header", 1 << _TRIGRAM_BITS, 1.1, uses_trigrams=True, has_prefix_view=False),
    FeatureGroup("subject", 1 << _TRIGRAM_BITS, 0.55, uses_trigrams=True, has_prefix_view=False),
)
# Words are the first group, so a word's feature index is also its row in `Model.word_counts`.
WORD_GROUP = 0
MARKUP_GROUP, TEXT_GROUP, HEADER_GROUP = map(
    [group.name for group in FEATURE_GROUPS].index, ("markup", "text", "header")
)
WORD_FEATURE_COUNT = FEATURE_GROUPS[WORD_GROUP].size
FEATURE_COUNT = sum(group.size for group in FEATURE_GROUPS)

_GROUP_WEIGHTS = np.array([group.weight for group in FEATURE_GROUPS], np.float32)
_SHARED_GROUP_MASK = np.array([not group.has_prefix_view for group in FEATURE_GROUPS])
# Pseudo-count added to each group's size, so that the features of a very small group do not dominate.
_SIZE_PRIOR = 10
# The lowest sort key of each message, view and group. An extra message marks the end of a full batch.
_BASE_KEYS = (
    np.arange((MAX_BATCH_SIZE + 1) * len(VIEWS))[:, None] * FEATURE_COUNT
    + np.cumsum([0, *[group.size for group in FEATURE_GROUPS[:-1]]])
).astype(np.uint32)
_BASE_KEYS = _BASE_KEYS.reshape(MAX_BATCH_SIZE + 1, len(VIEWS), len(FEATURE_GROUPS))

TEXT_FIELD_SEPARATOR = " . . "
_SEPARATOR_ESCAPE_TABLE = bytes.maketrans(b"._-", b"$$$")
_LOW_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_WORD_HASH_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
# The shift drops a four-byte load's last byte from the product.
_TRIGRAM_HASH_MULTIPLIER = np.uint32(0x9E3779 << 8)


def _build_key_layout(trigrams: bool) -> tuple[FeatureIndices, FeatureIndices]:
    """Return the base sort key and the index mask of each word or trigram input of a full batch.

    A message's inputs are in the order of FEATURE_GROUPS, first for the full view and then for the prefix view.
    """
    views, groups = np.array(
        [
            (view, group_index)
            for view in VIEWS
            for group_index, group in enumerate(FEATURE_GROUPS)
            if group.uses_trigrams == trigrams and (view == FULL_VIEW or group.has_prefix_view)
        ]
    ).T
    masks = np.array([FEATURE_GROUPS[group_index].size - 1 for group_index in groups], np.uint32)
    return _BASE_KEYS[:, views, groups].ravel(), np.tile(masks, MAX_BATCH_SIZE)


_WORD_BASE_KEYS, _WORD_MASKS = _build_key_layout(trigrams=False)
_TRIGRAM_BASE_KEYS, _ = _build_key_layout(trigrams=True)


class Features(NamedTuple):
    """A sparse binary matrix: `indices` concatenates segments whose lengths are `sizes` (messages, views, groups).

    The second stage's inputs have an item for each message: `Excerpt.signals`, and its keys in the sender history.
    """

    indices: FeatureIndices
    sizes: IntArray
    signals: Sequence[str] = ()
    history_keys: Sequence[HistoryKeys] = ()

    def get_word_indices(self) -> FeatureIndices:
        """Return the word indices of both views."""
        return self.indices[self.indices < WORD_FEATURE_COUNT]

    def get_full_view_word_indices(self) -> FeatureIndices:
        return self.get_group(WORD_GROUP)[0]

    def get_group(self, group: int) -> tuple[FeatureIndices, IntArray]:
        """Return the concatenated full-view indices of `group`, and their count for each message."""
        counts = self.sizes[:, FULL_VIEW, group]
        ends = self.sizes.cumsum()[group :: len(VIEWS) * len(FEATURE_GROUPS)]
        offsets = (ends - counts.cumsum()).repeat(counts)
        return self.indices.take(offsets + np.arange(len(offsets))), counts

    def compute_scales(self) -> FloatArray:
        """Return the value of a feature in each group. Shape: (messages, views, groups).

        The value is proportional to group weight / sqrt(group size + prior), so that a long text cannot dominate the
        header, and each view's vector has L2 norm 1.
        """
        sizes = copy_shared_groups(self.sizes.astype(np.float32))
        scales: FloatArray = np.divide(_GROUP_WEIGHTS, np.sqrt(sizes + _SIZE_PRIOR))
        scales /= np.sqrt(np.add.reduce(scales * scales * sizes, axis=2, keepdims=True))
        return scales

    def select_messages(self, mask: NDArray[np.bool_]) -> Features:
        if mask.all():
            return self
        return Features(
            self.indices[mask.repeat(self.sizes.sum(axis=(1, 2)))],
            self.sizes[mask],
            list(compress(self.signals, mask)),
            list(compress(self.history_keys, mask)),
        )


def copy_shared_groups(by_group: FloatArray) -> FloatArray:
    """Copy the shared groups' values from the full view to the prefix view. Shape: (messages, views, groups)."""
    np.copyto(by_group[:, PREFIX_VIEW], by_group[:, FULL_VIEW], where=_SHARED_GROUP_MASK)
    return by_group


def join_text_fields(excerpt: Excerpt | ParsedMessage) -> str:
    return TEXT_FIELD_SEPARATOR.join((excerpt.subject, excerpt.text, excerpt.file_names))


def compute_prefix_length(excerpt: Excerpt) -> int:
    return len(excerpt.subject.encode()) + PREFIX_SIZE


def extract_features(excerpts: Sequence[Excerpt], tokenizer: Tokenizer) -> Features:
    """Return the features of any number of `excerpts`."""
    if 0 < len(excerpts) <= MAX_BATCH_SIZE:
        return _extract_batch_features(excerpts, tokenizer)
    batches = [
        Features(np.empty(0, np.uint32), np.empty((0, len(VIEWS), len(FEATURE_GROUPS)), np.intp)),
        *(_extract_batch_features(batch, tokenizer) for batch in batched(excerpts, MAX_BATCH_SIZE, strict=False)),
    ]
    return Features(
        np.concatenate([batch.indices for batch in batches]),
        np.concatenate([batch.sizes for batch in batches]),
        [signals for batch in batches for signals in batch.signals],
        [keys for batch in batches for keys in batch.history_keys],
    )


def _extract_batch_features(excerpts: Sequence[Excerpt], tokenizer: Tokenizer) -> Features:
    """Return the features of 1 to MAX_BATCH_SIZE `excerpts`.

    Each feature becomes a sort key of its message, view and index, so one sort orders and deduplicates the batch.
    """
    word_inputs: list[bytes] = []
    trigram_inputs: list[bytes] = []
    for excerpt in excerpts:
        prefix_length = compute_prefix_length(excerpt)
        words = tokenizer.segment(join_text_fields(excerpt))
        text = f"{excerpt.subject} {excerpt.text[:MAX_TRIGRAM_TEXT_SIZE]}".encode()
        # The order must match `_build_key_layout`.
        word_inputs += (
            words,
            excerpt.markup.encode(),
            _escape_separators(excerpt.link_domains),
            words[:prefix_length],
        )
        trigram_inputs += (
            text[:MAX_TRIGRAM_TEXT_SIZE],
            excerpt.header[-MAX_TRIGRAM_HEADER_SIZE:],
            excerpt.subject.encode(),
            text[:prefix_length],
        )
    keys = _sort_unique(np.concatenate((_compute_word_keys(word_inputs), _compute_trigram_keys(trigram_inputs))))
    bounds = keys.searchsorted(_BASE_KEYS.ravel()[: len(excerpts) * len(VIEWS) * len(FEATURE_GROUPS) + 1])
    keys &= FEATURE_COUNT - 1
    return Features(
        keys,
        (bounds[1:] - bounds[:-1]).reshape(-1, len(VIEWS), len(FEATURE_GROUPS)),
        [excerpt.signals for excerpt in excerpts],
        list(map(compute_history_keys, excerpts)),
    )


def compute_word_indices(words: Sequence[str]) -> FeatureIndices:
    """Return the feature index of each of `words`, which must be tokenizer output."""
    return _hash_words([" ".join(words).encode()])[0] & np.uint32(WORD_FEATURE_COUNT - 1)


def sum_segments(values: FloatArray, sizes: IntArray) -> FloatArray:
    """Sum consecutive segments of `values` with lengths `sizes`, which may be 0. The result has the same shape."""
    flat = sizes.ravel()
    totals = np.zeros(len(flat), np.float32)
    nonempty = flat.nonzero()[0]
    totals[nonempty] = np.add.reduceat(values, (flat.cumsum() - flat)[nonempty])
    return totals.reshape(sizes.shape)


def _escape_separators(names: str) -> bytes:
    """Replace the separators in `names`, so that each domain hashes as one word."""
    return names.encode().translate(_SEPARATOR_ESCAPE_TABLE)


def _sort_unique(keys: FeatureIndices) -> FeatureIndices:
    """Sort `keys` in place and return the distinct values. Several times faster than `np.unique`."""
    keys.sort()
    distinct = np.empty(len(keys), np.bool_)
    distinct[0] = True
    np.not_equal(keys[1:], keys[:-1], out=distinct[1:])
    return keys.compress(distinct)


def _compute_word_keys(inputs: list[bytes]) -> FeatureIndices:
    keys, counts = _hash_words(inputs)
    keys &= _WORD_MASKS[: len(inputs)].repeat(counts)
    keys += _WORD_BASE_KEYS[: len(inputs)].repeat(counts)
    return keys


def _hash_words(inputs: list[bytes]) -> tuple[FeatureIndices, IntArray]:
    """Hash each word's length and first and last eight bytes. Return the hashes, and each input's word count."""
    joined = b" ".join((b"", *inputs, b" " * 8)).translate(WORD_SEPARATOR_TABLE)
    is_letter = np.frombuffer(joined, np.uint8) != 0x20
    edges = (is_letter[1:] != is_letter[:-1]).nonzero()[0]
    starts, ends = edges[::2], edges[1::2]
    lengths = ends - starts
    # A strided view: the eight bytes at each offset, as one integer.
    windows: NDArray[np.uint64] = np.ndarray(len(joined) - 8, "<u8", joined, 1, (1,))
    masks = _LOW_BYTE_MASKS.take(lengths, mode="clip")
    mixed = (windows[starts] & masks) * _WORD_HASH_MULTIPLIERS[0]
    mixed ^= mixed >> 29
    mixed += (windows[np.maximum(ends - 8, starts)] & masks) + lengths.view(np.uint64)
    mixed *= _WORD_HASH_MULTIPLIERS[1]
    bounds = starts.searchsorted(np.array([0, *[len(data) + 1 for data in inputs]]).cumsum())
    return (mixed >> 40).astype(np.uint32), bounds[1:] - bounds[:-1]


def _compute_trigram_keys(inputs: list[bytes]) -> FeatureIndices:
    # Two NULs separate the inputs, so that no trigram spans two of them.
    joined = b"\0\0".join((b"", *inputs, b"\0"))
    keys: FeatureIndices = np.ndarray(len(joined) - 3, "<u4", joined, 0, (1,)) * _TRIGRAM_HASH_MULTIPLIER
    keys >>= 32 - _TRIGRAM_BITS
    keys += _TRIGRAM_BASE_KEYS[: len(inputs)].repeat([len(data) + 2 for data in inputs])
    return keys
