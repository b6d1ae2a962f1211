"""Per-message overrides, which take precedence over the scorer. Never raises.

An override is keyed by the message's fingerprint, so it applies to exactly the copies with the same content. Its scope
is one user or all users. A released copy also carries a random token, so that it is delivered wherever an alias
expands to, while the same message sent again to another recipient is not.
"""

import re
from collections.abc import Callable
from enum import IntEnum

from mailfilter.classifier.verdict import Verdict
from mailfilter.feedback.records import FeedbackIndex, Topic, compute_bucket, compute_item_hash
from mailfilter.message.headers.parsing import get_field_values
from mailfilter.message.parsing import MessageParser

ALL_USERS = ""
# The scope for a copy without a recipient, such as a file given to `classify`.
UNKNOWN_RECIPIENT = "?"
FORCED_HAM_SCORE = -1.0

_FINGERPRINT_SIZE = 16
_RELEASE_TOKEN_PATTERN = re.compile(rb"release=([0-9a-f]{32})\b")


class Override(IntEnum):
    NONE = 0
    HAM = 1
    SPAM = 2
    RELEASED = 3
    # Mail that mailfilter sent, such as a digest. It is always delivered, and never learned.
    SELF_SENT = 4


def compute_keyed_fingerprint(message: MessageParser) -> bytes:
    return message.compute_header_key().to_bytes(4) + message.compute_fingerprint()


def compute_message_key(fingerprint: bytes, scope: str) -> tuple[int, int]:
    """Return the bucket and item hash. `scope` is a user, ALL_USERS, UNKNOWN_RECIPIENT or a release token."""
    header_key, content = fingerprint[:-_FINGERPRINT_SIZE], fingerprint[-_FINGERPRINT_SIZE:]
    return compute_bucket(Topic.MESSAGE, header_key), compute_item_hash(f"{content.hex()} {scope}")


def compute_identity_key(identity: bytes) -> tuple[int, int]:
    """Return the bucket and item hash of an override stored by release 1.0.0, which kept a prefix of the identity."""
    return compute_bucket(Topic.IDENTITY, b""), int.from_bytes(identity[:8]) >> 4 << 3


def build_override_lookup(
    message: MessageParser, raw: bytes, feedback: FeedbackIndex
) -> Callable[[list[str]], tuple[Override, str]] | None:
    """Return a function from a user's names to their override and release token, or None if there is no override."""
    # Computing the identity of a message with too many parts is slow, and only padded spam has that many.
    should_check_identity = feedback.has_topic(Topic.IDENTITY) and not message.is_too_complex
    identity_override = Override(
        feedback.get(*compute_identity_key(message.compute_identity())) if should_check_identity else 0
    )
    if not (
        feedback.has_topic(Topic.MESSAGE)
        and feedback.has_bucket(compute_bucket(Topic.MESSAGE, message.compute_header_key().to_bytes(4)))
    ):
        return (lambda _: (identity_override, "")) if identity_override else None
    fingerprint = compute_keyed_fingerprint(message)

    def get_override(scope: str) -> Override:
        return Override(feedback.get(*compute_message_key(fingerprint, scope)))

    claimed_tokens = (
        match[1].decode()
        for value in get_field_values(raw, b"x-mailfilter")
        if (match := _RELEASE_TOKEN_PATTERN.search(value))
    )
    token = next(filter(get_override, claimed_tokens), "")
    shared = Override.RELEASED if token else get_override(ALL_USERS) or identity_override
    return lambda names: (next(filter(None, map(get_override, names)), shared), token)


def apply_override(verdict: Verdict, override: Override, token: str, threshold: float) -> Verdict:
    if override in (Override.RELEASED, Override.SELF_SENT):
        return Verdict(min(verdict.score, FORCED_HAM_SCORE), "ham", "released", token)
    if override is Override.NONE or verdict.reason == "gtube":
        return verdict
    return ensure_verdict(verdict, override is Override.SPAM, "corrected", threshold)


def ensure_verdict(verdict: Verdict, spam: bool, reason: str, threshold: float) -> Verdict:
    """Return `verdict` if it agrees with `spam`, and otherwise a verdict with a score just past the boundary."""
    if verdict.verdict == ("spam" if spam else "ham"):
        return verdict
    return Verdict(threshold + 1, "spam", reason) if spam else Verdict(FORCED_HAM_SCORE, "ham", reason)
