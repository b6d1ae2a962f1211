"""Searches, reads and deletes quarantined messages. The `release` module delivers them.

A `user` parameter is the envelope address of a non-admin user, who can access only their own copies. No result names
another recipient. Raises MailfilterError, except that a function that takes several ids returns the error for each.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.delivery.replies import Reply
from mailfilter.errors import MailfilterError
from mailfilter.store.paging import PagePosition, ResultPage, iter_paginated
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.rows import NotQuarantinedError, QuarantinedMessage, make_not_quarantined_error
from mailfilter.store.quarantine.trash import Trash
from mailfilter.store.search import Query

# The origin of the training example that a release creates, as `forget --source` matches it.
RELEASE_ORIGIN = "quarantine"
# With `too_many_parts`, some parts were not parsed, and any of them may be an executable.
DANGEROUS_SIGNALS = frozenset(
    "program double_extension archived_program archived_page macros password_form too_many_parts".split()
)


class QuarantinedContent(NamedTuple):
    """If `is_dangerous`, the message has an attachment that only the admin may release."""

    quarantined: QuarantinedMessage
    raw: bytes
    is_dangerous: bool


class ActionResult(NamedTuple):
    """The result for one id. `completed_recipients` are those whose copies were released or deleted.

    After an `error`, all other copies remain quarantined; a TemporaryError can be retried. A `warning` is non-fatal.
    `rejections` are the next hop's replies for the recipients whom a release did not reach.
    """

    id: str
    completed_recipients: Sequence[bytes] = ()
    error: MailfilterError | None = None
    warning: str = ""
    rejections: Sequence[Reply] = ()


def search_quarantine(
    settings: Settings, query: Query, after: str = "", limit: int = 50
) -> ResultPage[QuarantinedMessage]:
    """Search all messages for the admin, newest first. Each has only the recipients that match `query`."""
    page = Quarantine(settings).search(query, after, limit)
    messages = [message._replace(recipients=message.select_recipients((), query.recipients)) for message in page.items]
    return page._replace(items=messages)


def get_quarantine_position(settings: Settings, user: str | None, query: Query, after: str, limit: int) -> PagePosition:
    return Quarantine(settings).get_page_position(query, after, limit, None if user is None else _encode_address(user))


def iter_quarantine(settings: Settings, query: Query) -> Iterator[QuarantinedMessage]:
    """Yield all matching messages for the admin, oldest first, in bounded memory."""
    return Quarantine(settings).iter_messages(query)


def search_user_quarantine(
    settings: Settings, user: str, query: Query, after: str = "", limit: int = 50
) -> ResultPage[QuarantinedMessage]:
    """Search the copies of `user`, lowest score first."""
    return Quarantine(settings).search_by_recipient(_encode_address(user), query, after, limit)


def read_quarantined(settings: Settings, id: str, *, user: str | None = None) -> QuarantinedContent:
    quarantined, raw = Quarantine(settings).read(id)
    with sanitize_recipient_errors(id, user):
        quarantined = quarantined._replace(recipients=quarantined.select_recipients(get_recipient_filter(user)))
    return QuarantinedContent(quarantined, raw, is_dangerous(raw, settings))


def delete_quarantined(
    settings: Settings, ids: Iterable[str], recipients: Sequence[bytes] = (), *, user: str | None = None
) -> list[ActionResult]:
    """Delete the copies of `user` if given, else those of `recipients`, else all copies."""
    results = []
    with Quarantine(settings).begin_batch() as quarantine:
        for id in dict.fromkeys(ids):
            try:
                with sanitize_recipient_errors(id, user):
                    results.append(ActionResult(id, quarantine.delete(id, get_recipient_filter(user) or recipients)))
            except MailfilterError as error:
                results.append(ActionResult(id, error=error))
    return results


def expire_quarantined(settings: Settings, before: float) -> tuple[int, int]:
    """Delete the messages that arrived before the Unix time `before`. Return their count and total bytes.

    Also erase the expired deletions in the trash, and those made before `before`.
    """
    totals = Quarantine(settings).expire(before)
    Trash(settings).purge(before)
    return totals


def list_unnotified_messages(quarantine: Quarantine, address: bytes) -> list[QuarantinedMessage]:
    """Return the messages that no digest has listed for `address` yet, lowest score first."""
    return list(
        iter_paginated(
            lambda after, limit: quarantine.search_by_recipient(address, Query(), after, limit, unnotified_only=True)
        )
    )


def is_dangerous(raw: bytes, settings: Settings) -> bool:
    from mailfilter.extraction import extract_excerpt
    from mailfilter.message.parsing import MessageParser

    return not DANGEROUS_SIGNALS.isdisjoint(extract_excerpt(MessageParser(raw), raw, None, settings).signals.split())


def get_recipient_filter(user: str | None) -> list[bytes]:
    """Return the recipient filter for `user`. An empty list matches all recipients."""
    return [] if user is None else [_encode_address(user)]


@contextmanager
def sanitize_recipient_errors(id: str, user: str | None) -> Iterator[None]:
    """Give `user` the same error for another user's message as for one that does not exist."""
    try:
        yield
    except NotQuarantinedError:
        if user is None:
            raise
        raise make_not_quarantined_error(id) from None


def _encode_address(user: str) -> bytes:
    return user.encode(errors="surrogateescape")
