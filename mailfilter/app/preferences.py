"""Lists, adds and removes users' sender preferences. Raises MailfilterError."""

import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from mailfilter.classifier.signals.table import AUTHENTICATED_SIGNALS, PHISHING_SIGNALS
from mailfilter.config.input_method import normalize_typed_address
from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.feedback.preferences import Preference, compute_preference_key
from mailfilter.feedback.records import FeedbackRecord, Topic
from mailfilter.feedback.senders import ORIGINATOR_SEPARATOR, get_sender_address
from mailfilter.message.address import fold_address, split_address
from mailfilter.policy.users import ADMIN_USER, list_user_names, resolve_user
from mailfilter.store.feedback.database import FeedbackStore, begin_feedback_update, open_existing_feedback_store
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.rows import QuarantinedMessage
from mailfilter.store.search import Query

MAX_PREFERENCE_COUNT = 5000
_DATABASE_TIMEOUT = 15
_MAX_INSPECTED_MESSAGE_COUNT = 2000
# An address, bare or as a mail client copies it: `Name <address>` or `mailto:address`.
_TYPED_SENDER_PATTERN = re.compile(
    r"""(?:[^<>]*<\s*)?(?:mailto:)?([^\s<>@,;:"()*]{1,200}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,10})\.?\s*>?[,;]?"""
)


class InvalidSenderError(MailfilterError):
    """The text is not one mail address."""


class TooManyPreferencesError(MailfilterError):
    """The user would have more than MAX_PREFERENCE_COUNT preferences."""


class SenderPreference(NamedTuple):
    """`label` is `ham` or `spam`. `authenticated` describes the message that created it. `created_at` is Unix time.

    `sender` is an address. If a service sends from it, the preference covers only the customer `originator`.
    `scope` determines which of the sender's mail is covered.
    """

    user: str
    sender: str
    label: str
    authenticated: bool
    created_at: float
    originator: str = ""
    scope: Preference = Preference.NONE


class QuarantinedFromSender(NamedTuple):
    """The quarantined mail of an allowed sender. `cause` is why the preference did not apply to the latest message."""

    message_count: int
    cause: Literal["earlier", "unauthenticated", "phishing", "other"]
    latest_message: QuarantinedMessage


def list_preferences(settings: Settings, user: str = ADMIN_USER) -> list[SenderPreference]:
    """Return the preferences of `user`, or of all users for the admin, sorted by user and sender."""
    with open_existing_feedback_store(settings, _DATABASE_TIMEOUT) as feedback_store:
        return sorted(
            map(
                _to_sender_preference,
                _find_records(feedback_store, settings, user, Topic.SENDER) if feedback_store else (),
            )
        )


def add_preferences(settings: Settings, user: str, senders: Iterable[str], *, spam: bool) -> list[SenderPreference]:
    """Store and return a preference of `user` for each of the typed addresses `senders`, replacing earlier ones.

    A ham preference does not cover mail with phishing signals, which include failed authentication.
    """
    if (owner := resolve_user(user, settings)) == ADMIN_USER:
        raise MailfilterError("a preference needs --for ADDRESS; for all users, set allow_senders or block_senders")
    addresses = set(map(_parse_typed_sender, senders))
    value, now = Preference.SPAM if spam else Preference.HAM, time.time()
    records = [
        FeedbackRecord(*compute_preference_key(address, owner), value, owner, address, None, now)
        for address in sorted(addresses)
    ]
    with begin_feedback_update(settings, _DATABASE_TIMEOUT) as feedback_store:
        feedback_store.remove_records(_find_sender_records(feedback_store, settings, owner, addresses))
        if len(_find_records(feedback_store, settings, owner, Topic.SENDER)) + len(records) > MAX_PREFERENCE_COUNT:
            raise TooManyPreferencesError(f"{owner} would have more than {MAX_PREFERENCE_COUNT} preferences")
        feedback_store.put_records(records)
    return list(map(_to_sender_preference, records))


def find_quarantined_despite_preference(
    settings: Settings, user: str, preferences: Iterable[SenderPreference]
) -> dict[SenderPreference, QuarantinedFromSender]:
    """Return the quarantined mail of `user` for each ham preference in `preferences` that has any."""
    page = Quarantine(settings).search_by_recipient(user.encode(), Query(), limit=_MAX_INSPECTED_MESSAGE_COUNT)
    messages_by_sender: dict[str, list[QuarantinedMessage]] = {}
    for message in page.items:
        messages_by_sender.setdefault(fold_address(message.from_address), []).append(message)
    return {
        preference: _summarize_quarantined(preference, messages)
        for preference in preferences
        if preference.label == "ham" and (messages := messages_by_sender.get(preference.sender))
    }


def remove_preferences(settings: Settings, user: str, senders: Collection[str]) -> list[SenderPreference]:
    """Remove and return the preferences for the addresses `senders`: those of `user`, or of all users for the admin.

    The labels on their mail then no longer extend to near-duplicates either.
    """
    addresses = {fold_address(form) for sender in senders for form in (sender, normalize_typed_address(sender))}
    for sender in senders:
        with suppress(InvalidSenderError):
            addresses.add(_parse_typed_sender(sender))
    with begin_feedback_update(settings, _DATABASE_TIMEOUT) as feedback_store:
        records = _find_sender_records(feedback_store, settings, user, addresses)
        feedback_store.remove_records(records)
    return sorted(_to_sender_preference(record) for record in records if record.topic == Topic.SENDER)


def _parse_typed_sender(text: str) -> str:
    """Return the address in `text` as a From field has it: in lower case, with an ASCII domain where possible."""
    match = _TYPED_SENDER_PATTERN.fullmatch(normalize_typed_address(text).strip().lower())
    if not match or not match[1].isprintable():
        raise InvalidSenderError(f"a sender must be one address, such as news@example.com, and {text!r} is not one")
    local_part, domain = split_address(match[1])
    with suppress(UnicodeError):
        domain = domain.encode("idna").decode() if local_part.isascii() else domain
    return f"{local_part}@{domain}"


def _summarize_quarantined(preference: SenderPreference, messages: list[QuarantinedMessage]) -> QuarantinedFromSender:
    latest = max(messages, key=lambda message: message.received_at)
    if latest.reason in ("blocked", "rule", "protected_name"):
        return QuarantinedFromSender(len(messages), "other", latest)
    if preference.scope == Preference.HAM and not PHISHING_SIGNALS.isdisjoint(latest.signals):
        return QuarantinedFromSender(len(messages), "phishing", latest)
    if preference.scope == Preference.HAM_IF_AUTHENTICATED and AUTHENTICATED_SIGNALS.isdisjoint(latest.signals):
        return QuarantinedFromSender(len(messages), "unauthenticated", latest)
    is_earlier = latest.received_at < preference.created_at
    return QuarantinedFromSender(len(messages), "earlier" if is_earlier else "other", latest)


def _find_sender_records(
    feedback_store: FeedbackStore, settings: Settings, user: str, addresses: Collection[str]
) -> list[FeedbackRecord]:
    return [
        record
        for topic in (Topic.SENDER, Topic.NEAR_DUPLICATE, Topic.REPORTED_ADDRESS)
        for record in _find_records(feedback_store, settings, user, topic)
        if get_sender_address(record.sender) in addresses
    ]


def _find_records(feedback_store: FeedbackStore, settings: Settings, user: str, topic: Topic) -> list[FeedbackRecord]:
    names = list_user_names(user.encode(errors="replace"), settings)
    if names == [ADMIN_USER]:
        rows = feedback_store.find_by_topic(topic)
    else:
        rows = [row for name in names for row in feedback_store.find_by_user(name)]
    return [record for record in map(FeedbackRecord._make, rows) if record.topic == topic]


def _to_sender_preference(record: FeedbackRecord) -> SenderPreference:
    is_authenticated = record.value in (Preference.HAM_IF_AUTHENTICATED, Preference.SPAM)
    address, _, originator = record.sender.partition(ORIGINATOR_SEPARATOR)
    return SenderPreference(
        record.user,
        address,
        "spam" if Preference(record.value).is_spam else "ham",
        is_authenticated,
        record.created_at,
        originator,
        Preference(record.value),
    )
