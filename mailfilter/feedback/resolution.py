"""Applies feedback to the scorer's verdict, for each recipient. Never raises.

In order of precedence: an override of this message, a reply to outgoing mail, the user's sender preference, the user's
label on a near-duplicate, the scorer.
"""

from mailfilter.classifier.signals.table import (
    AUTHENTICATED_SIGNALS,
    FORGERY_SIGNALS,
    PHISHING_SIGNALS,
    SIGNALS_BY_NAME,
)
from mailfilter.classifier.verdict import Verdict
from mailfilter.config.settings import Settings
from mailfilter.feedback.correspondents import (
    compute_name_key,
    is_correspondent,
    is_reply,
    normalize_display_name,
    parse_single_mailbox,
)
from mailfilter.feedback.near_duplicates import (
    CLONE_SCOPE,
    NearDuplicateMatcher,
    compute_reported_address_key,
    get_report_scope,
    get_rescue_scope,
)
from mailfilter.feedback.overrides import (
    ALL_USERS,
    UNKNOWN_RECIPIENT,
    Override,
    apply_override,
    build_override_lookup,
    ensure_verdict,
)
from mailfilter.feedback.preferences import compute_preference_key, is_preferred_as_ham
from mailfilter.feedback.records import FeedbackIndex, Topic
from mailfilter.feedback.senders import (
    extract_sender,
    get_sender_address,
    is_colleague_or_correspondent,
    is_established,
)
from mailfilter.feedback.threads import detect_thread_signals
from mailfilter.message.excerpt import Excerpt
from mailfilter.message.parsing import MessageParser
from mailfilter.policy.users import list_user_names

# Phishing signals that occasionally fire on ham, such as a link to a server's IP address.
_WEAK_PHISHING_SIGNALS = frozenset(
    name for name in PHISHING_SIGNALS - FORGERY_SIGNALS if SIGNALS_BY_NAME[name].points < 10
)
_SENDER_TOPICS = Topic.SENDER, Topic.CORRESPONDENT, Topic.NEAR_DUPLICATE


class MessageFeedback:
    """The feedback that applies to one message and its sender. `raw` is the message's original bytes."""

    def __init__(self, message: MessageParser, raw: bytes, feedback: FeedbackIndex, settings: Settings) -> None:
        self._feedback, self._settings = feedback, settings
        overrides = build_override_lookup(message, raw, feedback)
        self._has_overrides = overrides is not None
        self._lookup_override = overrides or (lambda _: (Override.NONE, ""))
        has_sender_records = any(map(feedback.has_topic, _SENDER_TOPICS))
        display_name, self._address = parse_single_mailbox(raw, b"from") if has_sender_records else ("", "")
        self._is_reply = bool(self._address) and is_reply(raw, self._address, feedback)
        self._has_preferences = bool(self._address) and feedback.has_bucket(
            compute_preference_key(self._address, "")[0]
        )
        self.is_from_correspondent = bool(self._address) and is_correspondent(self._address, feedback)
        self.thread_signals = detect_thread_signals(raw, self._address, feedback)
        may_be_spoofed = feedback.has_topic(Topic.DISPLAY_NAME) and not self.is_from_correspondent
        self._name = normalize_display_name(display_name) if may_be_spoofed else ""
        self._cached_sender: str | None = None
        self._cached_matcher: NearDuplicateMatcher | None = None

    def has_correspondent_name(self) -> bool:
        """Return whether the message may have the name of any user's correspondent, but another address."""
        return bool(self._name) and self._feedback.has_bucket(compute_name_key(self._name, ALL_USERS)[0])

    def is_name_spoofed(self, recipient: bytes | None, excerpt: Excerpt) -> bool:
        """Return whether the name is that of a correspondent of `recipient`, who has not labeled this sender as ham."""
        users = self._list_users(recipient)
        if not any(self._feedback.get(*compute_name_key(self._name, scope)) for scope in (*users, ALL_USERS)):
            return False
        sender, signals = self._get_sender(excerpt), AUTHENTICATED_SIGNALS.intersection(excerpt.signals.split())
        return not any(is_preferred_as_ham(user, sender, signals, self._feedback) for user in users)

    def is_recipient_specific(self, verdict: Verdict, excerpt: Excerpt) -> bool:
        """Return whether feedback may change the scorer's `verdict` for some recipients only."""
        return self._has_preferences or self._has_overrides or self._find_near_duplicates(verdict, excerpt) is not None

    def apply_override(self, verdict: Verdict) -> Verdict:
        """Apply only the message's own override, for a copy without a recipient."""
        return apply_override(verdict, *self._lookup_override([UNKNOWN_RECIPIENT]), self._settings.threshold)

    def resolve_verdict(self, recipient: bytes | None, verdict: Verdict, excerpt: Excerpt) -> Verdict:
        """Return the verdict for `recipient`: None for a copy without one, or b"" for a user without feedback."""
        threshold, signals, users = self._settings.threshold, excerpt.signals.split(), self._list_users(recipient)
        override, token = self._lookup_override(users)
        if override or verdict.reason == "gtube":
            return apply_override(verdict, override, token, threshold)
        if self._is_reply:
            phishing_signals = PHISHING_SIGNALS.intersection(signals)
            if not phishing_signals:
                return ensure_verdict(verdict, False, "reply", threshold)
            if len(phishing_signals) == 1 and phishing_signals <= _WEAK_PHISHING_SIGNALS and verdict.verdict == "spam":
                verdict = Verdict(0.0, "unsure", "reply")
        for user in users if self._has_preferences else ():
            if (is_ham := is_preferred_as_ham(user, self._get_sender(excerpt), signals, self._feedback)) is not None:
                return ensure_verdict(verdict, not is_ham, "preference", threshold)
        if recipient and (matcher := self._find_near_duplicates(verdict, excerpt)):
            for user in users:
                if (is_ham := self._match_labels(matcher, user, excerpt)) is not None:
                    return ensure_verdict(verdict, not is_ham, "preference", threshold)
        if verdict.verdict == "spam" and self._is_original_of_reported_clone(excerpt):
            return Verdict(0.0, "unsure", "established")
        return verdict

    def _is_original_of_reported_clone(self, excerpt: Excerpt) -> bool:
        """Return whether an established sender's mail resembles a report, which raises its score once it is fitted."""
        signals = excerpt.signals.split()
        return (
            is_established(signals)
            and PHISHING_SIGNALS.isdisjoint(signals)
            and self._feedback.has_topic(Topic.NEAR_DUPLICATE)
            and self._get_matcher(excerpt).has_match(CLONE_SCOPE)
        )

    def _get_matcher(self, excerpt: Excerpt) -> NearDuplicateMatcher:
        self._cached_matcher = self._cached_matcher or NearDuplicateMatcher(excerpt, self._feedback)
        return self._cached_matcher

    def _list_users(self, recipient: bytes | None) -> list[str]:
        return [UNKNOWN_RECIPIENT] if recipient is None else list_user_names(recipient, self._settings)

    def _get_sender(self, excerpt: Excerpt) -> str:
        """Return the sender. The excerpt's header is truncated, so it counts only if its address is the real one."""
        if self._cached_sender is None:
            sender = extract_sender(excerpt)
            self._cached_sender = sender if get_sender_address(sender) == self._address else self._address
        return self._cached_sender

    def _find_near_duplicates(self, verdict: Verdict, excerpt: Excerpt) -> NearDuplicateMatcher | None:
        """Return None if no user's label on a near-duplicate can change `verdict`."""
        if not self._feedback.has_topic(Topic.NEAR_DUPLICATE):
            return None
        signals = excerpt.signals.split()
        if is_established(signals) or (verdict.verdict == "spam" and PHISHING_SIGNALS.isdisjoint(signals)):
            return None
        matcher = self._get_matcher(excerpt)
        return matcher if matcher.has_candidates() else None

    def _match_labels(self, matcher: NearDuplicateMatcher, user: str, excerpt: Excerpt) -> bool | None:
        """Return whether `user` labeled a near-duplicate as ham, or None if no such label covers this message."""
        signals = excerpt.signals.split()
        rescue_scope = get_rescue_scope(user, self._get_sender(excerpt), signals, excerpt.link_domains)
        if rescue_scope and matcher.has_match(rescue_scope):
            return True
        # For an address that the user reported, the sender preference has already decided what the report covers.
        if FORGERY_SIGNALS.isdisjoint(signals) and (
            "discussion-list" in excerpt.flags.split()
            or is_colleague_or_correspondent(self._address, user, self._settings, self._feedback)
            or self._feedback.get(*compute_reported_address_key(self._address, user))
        ):
            return None
        phishing_flags = {False, not PHISHING_SIGNALS.isdisjoint(signals)}
        is_reported = any(matcher.has_match(get_report_scope(user, is_phishing=flag)) for flag in phishing_flags)
        return False if is_reported else None
