"""Feedback records, and the hashed keys by which classification looks them up. Never raises."""

from enum import IntEnum
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

SECONDS_PER_DAY = 86_400


class Topic(IntEnum):
    """The type of a bucket's key. It is the bucket's top byte, so a topic without records is skipped cheaply."""

    MESSAGE = 1
    # A message released or corrected under release 1.0.0, which keyed overrides by identity.
    IDENTITY = 2
    SENDER = 3
    CORRESPONDENT = 4
    DISPLAY_NAME = 5
    NEAR_DUPLICATE = 6
    REPORTED_ADDRESS = 7
    CORRESPONDENT_DOMAIN = 8


class FeedbackRecord(NamedTuple):
    """`bucket` is the hash of a message or address, and `item_hash` that of the scope in which `value` applies.

    The other fields are for listing and removal: the labeler, the sender, the identity of the labeled message, and
    Unix times.
    """

    bucket: int
    item_hash: int
    value: int
    user: str = ""
    sender: str = ""
    identity: bytes | None = None
    created_at: float = 0.0
    expires_at: float | None = None

    @property
    def topic(self) -> int:
        return self.bucket >> 56


class FeedbackIndex(Protocol):
    """A read-only view of the records. `size` is 0 if there are none."""

    size: int

    def has_topic(self, kind: int) -> bool: ...
    def has_bucket(self, bucket: int) -> bool: ...
    def list_items(self, bucket: int) -> list[int]: ...
    def get(self, bucket: int, item: int) -> int:
        """Return the record's value, or 0 if there is none."""


def compute_bucket(topic: Topic, key: bytes) -> int:
    return topic << 56 | xxh3_64_intdigest(key) >> 8


def compute_item_hash(text: str) -> int:
    """Hash `text` with a cryptographic function, since a sender controls part of it and must not find collisions.

    The result fits a signed 64-bit column, and its lowest three bits are free for the value.
    """
    from hashlib import blake2b

    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest()) >> 4 << 3
