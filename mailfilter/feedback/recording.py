"""Writes and removes feedback records. Call these functions inside `begin_feedback_update`."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from mailfilter.classifier.signals.table import PHISHING_SIGNALS
from mailfilter.config.settings import Settings
from mailfilter.feedback.correspondents import (
    SentMessage,
    compute_name_key,
    is_correspondent,
    iter_correspondent_records,
    normalize_display_name,
)
from mailfilter.feedback.near_duplicates import (
    CLONE_SCOPE,
    NEAR_DUPLICATE_TTL_DAYS,
    compute_reported_address_key,
    compute_sketch,
    get_report_scope,
    get_rescue_scope,
)
from mailfilter.feedback.overrides import (
    ALL_USERS,
    UNKNOWN_RECIPIENT,
    Override,
    compute_identity_key,
    compute_message_key,
)
from mailfilter.feedback.preferences import Preference, compute_preference_key, get_preference, infer_preference
from mailfilter.feedback.records import SECONDS_PER_DAY, FeedbackRecord, Topic
from mailfilter.feedback.senders import extract_sender, get_sender_address, is_established
from mailfilter.message.excerpt import Excerpt, unpack_excerpt
from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.feedback.database import FeedbackStore
from mailfilter.store.feedback.lookup_file import LookupTable

# Long enough for a digest to be delivered, and skipped by the nightly training run.
SELF_SENT_TTL_DAYS = 90


class LabeledMessage(Protocol):
    """The fields of a training example that feedback is derived from."""

    @property
    def identity(self) -> bytes: ...
    @property
    def fingerprint(self) -> bytes: ...
    @property
    def spam(self) -> bool: ...
    @property
    def labeler(self) -> str: ...
    @property
    def excerpt(self) -> bytes: ...


def record_feedback(
    feedback_store: FeedbackStore, settings: Settings, examples: Iterable[tuple[LabeledMessage, bool]]
) -> None:
    """Record the feedback of `examples`: pairs of an example and whether it is a correction.

    A correction always gets an override, and a user's also covers near-duplicates. Releases block while this runs, so
    it batches its writes, and queries the database only for released messages.
    """
    now, feedback = time.time(), feedback_store.load_lookup_table()
    latest = _select_latest_examples(examples)
    site_wide = _find_site_wide_labelers(feedback_store, settings, {example.labeler for example, _ in latest})
    records: dict[tuple[int, int], FeedbackRecord] = {}
    obsolete_keys: list[tuple[int, int]] = []
    for example, correction in latest:
        if is_self_sent(example.fingerprint, feedback):
            continue
        # Preferences and replies outrank the scorer, so reported spam may need an override even if the scorer agrees.
        needs_override = False
        if example.labeler != ADMIN_USER or (example.spam and feedback.has_topic(Topic.CORRESPONDENT)):
            excerpt = unpack_excerpt(example.excerpt)
            sender = extract_sender(excerpt)
            preference = infer_preference(excerpt, sender, example.spam, example.labeler, settings, feedback)
            key = compute_preference_key(sender, example.labeler)
            run_preference = Preference(records[key].value if key in records else 0)
            previous = run_preference or get_preference(example.labeler, sender, feedback)
            # A run's examples are unordered, so if it has both labels for one sender, ham takes precedence.
            is_contradicted = example.spam and run_preference and not run_preference.is_spam
            if example.labeler != ADMIN_USER and preference.should_replace(previous) and not is_contradicted:
                records[key] = FeedbackRecord(*key, preference, example.labeler, sender, example.identity, now)
            else:
                needs_override = bool(previous) or is_correspondent(get_sender_address(sender), feedback)
            if example.labeler != ADMIN_USER and feedback.has_topic(Topic.NEAR_DUPLICATE):
                opposite_keys = _list_near_duplicate_keys(excerpt, sender, example.labeler, spam=not example.spam)
                obsolete_keys += [key for key in opposite_keys if feedback.get(*key)]
            if example.labeler != ADMIN_USER and (correction or example.spam):
                new_records = _build_near_duplicate_records(example, excerpt, sender, now, correction=correction)
                records |= {record[:2]: record for record in new_records}
        if example.fingerprint and (correction or needs_override or _has_possible_override(example, feedback)):
            override = Override.SPAM if example.spam else Override.HAM
            for key in _remove_conflicting_overrides(
                feedback_store, feedback, example, site_wide=example.labeler in site_wide
            ):
                records[key] = FeedbackRecord(*key, override, example.labeler, "", example.identity, now)
    if obsolete_keys:
        feedback_store.remove_records(obsolete_keys)
    feedback_store.put_records(records.values())


def remove_message_feedback(feedback_store: FeedbackStore, messages: Sequence[tuple[bytes, str]]) -> None:
    """Remove the records of each (identity, labeler) in `messages`. ADMIN_USER removes those of every labeler."""
    feedback = feedback_store.load_lookup_table()
    withdrawn = set(messages)
    records = map(FeedbackRecord._make, feedback_store.find_by_identities(identity for identity, _ in messages))
    feedback_store.remove_records(
        record
        for record in records
        if (record.identity, ADMIN_USER) in withdrawn or (record.identity, record.user) in withdrawn
    )
    identity_keys = (compute_identity_key(identity) for identity, labeler in withdrawn if labeler == ADMIN_USER)
    feedback_store.remove_records(key for key in identity_keys if feedback.get(*key))


def remove_user_feedback(feedback_store: FeedbackStore, user: str) -> None:
    records = (FeedbackRecord(*row) for row in feedback_store.find_by_user(user) if user != ADMIN_USER)
    feedback_store.remove_records(
        record for record in records if record.topic != Topic.MESSAGE or record.value != Override.RELEASED
    )


def has_sole_labeler(labelers: Iterable[str], settings: Settings, has_other_labeler: Callable[[str], bool]) -> bool:
    """Return whether the home has no `local_domains` and exactly one labeler apart from the admin.

    `labelers` are those of the current batch. `has_other_labeler(user)` checks the caller's store for earlier ones.
    """
    users = set(labelers) - {ADMIN_USER}
    return not settings.local_domains and len(users) == 1 and not has_other_labeler(*users)


def is_self_sent(fingerprint: bytes, feedback: LookupTable) -> bool:
    """Return whether mailfilter sent the message with `fingerprint`, which must then not be learned."""
    return (
        feedback.has_topic(Topic.MESSAGE)
        and feedback.get(*compute_message_key(fingerprint, ALL_USERS)) == Override.SELF_SENT
    )


def record_release(
    feedback_store: FeedbackStore, identity: bytes, fingerprint: bytes, recipients: Sequence[str]
) -> str:
    """Record the release to `recipients`, and return the token that the released copy must carry."""
    token, now = os.urandom(16).hex(), time.time()
    users_by_scope = dict.fromkeys((token, UNKNOWN_RECIPIENT), "") | {
        user: user for user in recipients if user != ADMIN_USER
    }
    feedback_store.put_records(
        FeedbackRecord(*compute_message_key(fingerprint, scope), Override.RELEASED, user, "", identity, now)
        for scope, user in users_by_scope.items()
    )
    return token


def cancel_release(feedback_store: FeedbackStore, identity: bytes, recipients: Sequence[str]) -> None:
    """Remove the release to `recipients`, and also the token unless the message stays released to another user."""
    releases = _find_releases(feedback_store, identity)
    if any(record.user and record.user not in recipients for record in releases):
        releases = [record for record in releases if record.user and record.user in recipients]
    feedback_store.remove_records(releases)


def record_global_override(
    feedback_store: FeedbackStore, messages: Iterable[tuple[bytes, bytes]], override: Override
) -> None:
    """Record `override` for all users. `messages` are pairs of an identity and a fingerprint."""
    now = time.time()
    expires = now + SELF_SENT_TTL_DAYS * SECONDS_PER_DAY if override is Override.SELF_SENT else None
    feedback_store.put_records(
        FeedbackRecord(*compute_message_key(fingerprint, ALL_USERS), override, "", "", identity, now, expires)
        for identity, fingerprint in messages
    )


def record_sent(feedback_store: FeedbackStore, sent_messages: Sequence[SentMessage]) -> None:
    """Record the correspondents of `sent_messages`. An older message never shortens an existing expiry time."""
    now, feedback = time.time(), feedback_store.load_lookup_table()
    # A name that was stored for all users becomes its author's.
    name_keys = (
        compute_name_key(normalize_display_name(name), ALL_USERS)
        for sent in sent_messages
        if sent.user != ALL_USERS
        for name, _ in sent.recipients
    )
    feedback_store.remove_records({key for key in name_keys if feedback.get(*key)})
    latest = {
        record[:2]: record
        for sent in sorted(sent_messages, key=lambda sent: sent.sent_at)
        for record in iter_correspondent_records(sent)
    }
    updates = []
    for key, record in latest.items():
        current_expiry = max([now, *(FeedbackRecord(*row).expires_at or 0 for row in feedback_store.find_by_key(*key))])
        if (record.expires_at or 0) > current_expiry + SECONDS_PER_DAY:
            updates.append(record)
    feedback_store.put_records(updates)


def _build_near_duplicate_records(
    example: LabeledMessage, excerpt: Excerpt, sender: str, now: float, *, correction: bool
) -> list[FeedbackRecord]:
    keys = _list_near_duplicate_keys(excerpt, sender, example.labeler, spam=example.spam, correction=correction)
    if keys and example.spam and sender and correction:
        keys.append(compute_reported_address_key(get_sender_address(sender), example.labeler))
    expires_at = now + NEAR_DUPLICATE_TTL_DAYS * SECONDS_PER_DAY
    return [FeedbackRecord(*key, 1, example.labeler, sender, example.identity, now, expires_at) for key in keys]


def _list_near_duplicate_keys(
    excerpt: Excerpt, sender: str, user: str, *, spam: bool, correction: bool = True
) -> list[tuple[int, int]]:
    signals = excerpt.signals.split()
    if spam:
        scopes = [get_report_scope(user, is_phishing=not PHISHING_SIGNALS.isdisjoint(signals))] if correction else []
        # Even a clone that was caught is fitted, and raises the score of its original.
        scopes += [] if is_established(signals) else [CLONE_SCOPE]
    else:
        scopes = [scope] if sender and (scope := get_rescue_scope(user, sender, signals, excerpt.link_domains)) else []
    sketch = compute_sketch(excerpt) if scopes else None
    return [key for scope in scopes for key in sketch.list_keys(scope)] if sketch else []


def _has_possible_override(example: LabeledMessage, feedback: LookupTable) -> bool:
    """Return whether the message may have an earlier override, which `example` must replace."""
    keys = [
        compute_message_key(example.fingerprint, scope) for scope in (example.labeler, ALL_USERS, UNKNOWN_RECIPIENT)
    ]
    return any(feedback.get(*key) for key in (*keys, compute_identity_key(example.identity)))


def _select_latest_examples(examples: Iterable[tuple[LabeledMessage, bool]]) -> list[tuple[LabeledMessage, bool]]:
    """Keep each labeler's last example for each copy of a message. It is a correction if any of theirs was."""
    latest: dict[tuple[bytes, str], tuple[LabeledMessage, bool]] = {}
    for example, correction in examples:
        key = example.identity + example.fingerprint, example.labeler
        latest[key] = example, latest.pop(key, (example, False))[1] or correction
    return list(latest.values())


def _find_site_wide_labelers(feedback_store: FeedbackStore, settings: Settings, labelers: set[str]) -> set[str]:
    """Return the labelers whose corrections apply to all users: the admin, and a home's sole labeler."""
    return (
        {ADMIN_USER, *labelers} if has_sole_labeler(labelers, settings, feedback_store.has_other_user) else {ADMIN_USER}
    )


def _remove_conflicting_overrides(
    feedback_store: FeedbackStore, feedback: LookupTable, example: LabeledMessage, *, site_wide: bool
) -> set[tuple[int, int]]:
    """Remove the releases and corrections that `example` contradicts, and return the keys for its override.

    A release is stronger than a ham label, since it overrides the blocklists, so a ham example does not replace it.
    """
    labeler, identity, fingerprint = example.labeler, example.identity, example.fingerprint
    keys = {compute_message_key(fingerprint, scope) for scope in (labeler, ALL_USERS if site_wide else labeler)}
    if any(
        feedback.get(*compute_message_key(fingerprint, scope)) == Override.RELEASED
        for scope in (UNKNOWN_RECIPIENT, ALL_USERS)
    ):
        if not example.spam:
            keys -= {record[:2] for record in _find_releases(feedback_store, identity)}
        elif site_wide:
            feedback_store.remove_records(_find_releases(feedback_store, identity))
        else:
            cancel_release(feedback_store, identity, [labeler])
    identity_override = feedback.get(*compute_identity_key(identity))  # as stored by release 1.0.0
    if site_wide and identity_override and (identity_override == Override.SPAM) != example.spam:
        feedback_store.remove_records([compute_identity_key(identity)])
    elif identity_override == Override.RELEASED and not example.spam:
        return set()
    return keys


def _find_releases(feedback_store: FeedbackStore, identity: bytes) -> list[FeedbackRecord]:
    records = (FeedbackRecord(*row) for row in feedback_store.find_by_identities([identity]))
    return [record for record in records if record.topic == Topic.MESSAGE and record.value == Override.RELEASED]
