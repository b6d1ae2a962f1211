"""Per-user sender preferences, inferred from explicit and implicit labels. Never raises.

From is easily forged, so a preference records whether the labeled message was authenticated. A forger can then neither
exploit a ham preference nor cause the real sender to be blocked.
"""

from collections.abc import Collection
from enum import IntEnum

from mailfilter.classifier.signals.table import (
    AUTHENTICATED_SIGNALS,
    FORGERY_SIGNALS,
    NAMESAKE_SIGNALS,
    PHISHING_SIGNALS,
)
from mailfilter.config.settings import Settings
from mailfilter.feedback.records import FeedbackIndex, Topic, compute_bucket, compute_item_hash
from mailfilter.feedback.senders import get_sender_address, is_colleague_or_correspondent
from mailfilter.message.excerpt import Excerpt


class Preference(IntEnum):
    NONE = 0
    # Applies to mail without phishing signals.
    HAM = 1
    # Applies to authenticated mail only.
    HAM_IF_AUTHENTICATED = 2
    SPAM = 3
    # The reported message may have been forged, so authenticated mail is exempt.
    SPAM_UNLESS_AUTHENTICATED = 4
    # The reported message had phishing signals, so only unauthenticated mail with such signals is affected.
    SPAM_IF_PHISHING = 5

    @property
    def is_spam(self) -> bool:
        return self >= Preference.SPAM

    def should_replace(self, previous: int) -> bool:
        """Return whether to overwrite `previous`. A report of a possible forgery keeps the real sender's preference."""
        match self:
            case Preference.SPAM_UNLESS_AUTHENTICATED:
                return previous not in (Preference.HAM_IF_AUTHENTICATED, Preference.SPAM)
            case Preference.SPAM_IF_PHISHING:
                return previous in (Preference.NONE, Preference.SPAM_IF_PHISHING)
        return self is not Preference.NONE


def compute_preference_key(sender: str, user: str) -> tuple[int, int]:
    """`sender` is a result of `extract_sender`. All senders with one address share a bucket."""
    return compute_bucket(Topic.SENDER, get_sender_address(sender).encode()), compute_item_hash(f"{user} {sender}")


def get_preference(user: str, sender: str, feedback: FeedbackIndex) -> Preference:
    """Return the preference for `sender`, or else the one for its whole address."""
    return Preference(
        feedback.get(*compute_preference_key(sender, user))
        or feedback.get(*compute_preference_key(get_sender_address(sender), user))
    )


def infer_preference(
    excerpt: Excerpt, sender: str, spam: bool, user: str, settings: Settings, feedback: FeedbackIndex
) -> Preference:
    """Return the preference that the label of `user` on a message from `sender` implies, possibly NONE."""
    signals = set(excerpt.signals.split())
    is_authenticated = not AUTHENTICATED_SIGNALS.isdisjoint(signals)
    if not sender:
        return Preference.NONE
    if not spam:
        return Preference.HAM_IF_AUTHENTICATED if is_authenticated else Preference.HAM
    is_known = is_colleague_or_correspondent(get_sender_address(sender), user, settings, feedback)
    is_forged = not is_authenticated and not FORGERY_SIGNALS.isdisjoint(signals)
    if is_known or is_forged or "discussion-list" in excerpt.flags.split():
        return Preference.NONE
    if is_authenticated:
        return Preference.SPAM
    if PHISHING_SIGNALS.isdisjoint(signals):
        return Preference.SPAM_UNLESS_AUTHENTICATED
    return Preference.SPAM_IF_PHISHING


def is_preferred_as_ham(user: str, sender: str, signals: Collection[str], feedback: FeedbackIndex) -> bool | None:
    """Return whether `user` prefers this mail from `sender` as ham, or None if no preference applies."""
    is_authenticated = not AUTHENTICATED_SIGNALS.isdisjoint(signals)
    match get_preference(user, sender, feedback):
        case Preference.HAM if PHISHING_SIGNALS.intersection(signals) <= NAMESAKE_SIGNALS:
            return True
        case Preference.HAM_IF_AUTHENTICATED if is_authenticated:
            return True
        case Preference.SPAM:
            return False
        case Preference.SPAM_UNLESS_AUTHENTICATED if not is_authenticated:
            return False
        case Preference.SPAM_IF_PHISHING if not is_authenticated and not PHISHING_SIGNALS.isdisjoint(signals):
            return False
    return None
