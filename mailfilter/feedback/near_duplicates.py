"""Extends a user's label to near-duplicates of the labeled message, for that user only. Never raises.

A message's sketch is a MinHash of its text's byte shingles. Groups of minima (LSH bands) are the buckets in which its
records are stored, and a 60-bit signature, one bit per minimum, estimates the similarity to a record found there.
The stored signature is XORed with the hash of a scope, which names the user, so any other scope sees random bits.
The sketch is a stored format: changing it disables the existing records.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from mailfilter.classifier.signals.table import AUTHENTICATED_SIGNALS, NAMESAKE_SIGNALS, PHISHING_SIGNALS
from mailfilter.feedback.records import FeedbackIndex, Topic, compute_bucket, compute_item_hash
from mailfilter.message.excerpt import Excerpt
from mailfilter.text.words import WORD_SEPARATOR_TABLE

if TYPE_CHECKING:
    from numpy.typing import NDArray

NEAR_DUPLICATE_TTL_DAYS = 90
# The scope of all users' reports of senders that are not established. Such mail may be the clone of a real notice.
CLONE_SCOPE = "\nclone"

# In bytes. Only the start of the text is compared, since unrelated messages often share a footer.
_MIN_TEXT_SIZE, _MAX_TEXT_SIZE = 16, 1000
_SHINGLE_SIZE = 6
# The subject has its own bits, so that a banner which a gateway adds cannot make all short messages similar.
_TEXT_BIT_COUNT, _SUBJECT_BIT_COUNT = 48, 12
# A bit differs with probability (1 - J) / 2 at Jaccard similarity J, so this corresponds to J = 2/3.
_MAX_HAMMING_DISTANCE = 10
_BAND_COUNT, _BAND_SIZE = 8, 3
# Digits are separators, since a campaign varies its amounts and reference numbers.
_SEPARATOR_TABLE = WORD_SEPARATOR_TABLE.translate(bytes.maketrans(b"0123456789", b" " * 10))
# The shift drops the bytes beyond the shingle from the product with an eight-byte load.
_SHINGLE_MULTIPLIER = np.uint64(0x9E3779B97F4B << 8 * (8 - _SHINGLE_SIZE))
_MIX_MULTIPLIER = np.uint64(0xC2B2AE3D27D4EB4F)
# Pseudorandom odd numbers. Each is a starting point on the ring of hashes, and the multiplier for its minimum.
_SEEDS = np.array([xxh3_64_intdigest(bytes([index])) | 1 for index in range(_TEXT_BIT_COUNT)], np.uint64)


class Sketch(NamedTuple):
    """`signature` has the layout of an item hash."""

    buckets: list[int]
    signature: int

    def list_keys(self, scope: str) -> list[tuple[int, int]]:
        item = self.signature ^ compute_item_hash(scope)
        return [(bucket, item) for bucket in self.buckets]


class NearDuplicateMatcher:
    """The records that share a bucket with one message, for all users."""

    def __init__(self, excerpt: Excerpt, feedback: FeedbackIndex) -> None:
        buckets, signature = compute_sketch(excerpt) or ((), 0)
        self._differences = {item ^ signature for bucket in buckets for item in feedback.list_items(bucket)}

    def has_candidates(self) -> bool:
        return bool(self._differences)

    def has_match(self, scope: str) -> bool:
        scope_hash = compute_item_hash(scope)
        return any((difference ^ scope_hash).bit_count() <= _MAX_HAMMING_DISTANCE for difference in self._differences)


def compute_sketch(excerpt: Excerpt) -> Sketch | None:
    """Return the sketch of `excerpt`, or None if it has too little text to compare."""
    text = _normalize_text(f"{excerpt.subject} {excerpt.text[:_MAX_TEXT_SIZE]} {excerpt.file_names}")
    if len(text) < _MIN_TEXT_SIZE:
        return None
    text_minima = _compute_minima(text, _SEEDS)
    subject_minima = _compute_minima(_normalize_text(excerpt.subject), _SEEDS[:_SUBJECT_BIT_COUNT])
    bits = np.packbits(np.concatenate((text_minima, subject_minima)).view(np.int64) < 0)
    bands = text_minima[: _BAND_COUNT * _BAND_SIZE].reshape(_BAND_COUNT, _BAND_SIZE).sum(axis=1)
    return Sketch([Topic.NEAR_DUPLICATE << 56 | band >> 8 for band in bands.tolist()], int.from_bytes(bits) >> 1)


def get_report_scope(user: str, *, is_phishing: bool) -> str:
    """Phishing clones real notices, so a report of mail with phishing signals covers only mail that has some too."""
    return f"{user}\n{'phishing' if is_phishing else 'spam'}"


def get_rescue_scope(user: str, sender: str, signals: Collection[str], link_domains: str) -> str:
    """Return the scope of a ham label on unauthenticated mail with phishing signals, or "" for any other mail.

    No sender preference covers such mail. The scope excludes a copy whose sender, links or signals were changed.
    """
    phishing_signals = sorted(PHISHING_SIGNALS.intersection(signals) - NAMESAKE_SIGNALS)  # no example stores those
    if not phishing_signals or not AUTHENTICATED_SIGNALS.isdisjoint(signals):
        return ""
    return "\n".join((user, "ham", sender, *phishing_signals, *sorted(link_domains.split())))


def compute_reported_address_key(address: str, user: str) -> tuple[int, int]:
    """Return the key of the record that `user` reported mail from `address`."""
    return compute_bucket(Topic.REPORTED_ADDRESS, address.encode()), compute_item_hash(f"{user} {address}")


def _normalize_text(text: str) -> bytes:
    return b" ".join(text.encode()[:_MAX_TEXT_SIZE].translate(_SEPARATOR_TABLE).split())


def _compute_minima(text: bytes, seeds: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return, rehashed, the first shingle hash at or after each of `seeds`. Shape: (seeds,)."""
    padded = text + b" " * 8
    # A strided view of the eight bytes at each offset.
    hashes: NDArray[np.uint64] = np.ndarray(len(text) + 1, "<u8", padded, 0, (1,)) * _SHINGLE_MULTIPLIER
    hashes ^= hashes >> 29
    hashes *= _MIX_MULTIPLIER
    hashes.sort()
    return hashes.take(hashes.searchsorted(seeds), mode="wrap") * seeds
