"""Deletes quarantined messages reversibly, for the web pages, and undoes such deletions. Errors are returned by id.

A copy is committed to its new store before it is removed from the old one, so an interruption loses nothing.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from mailfilter.app.quarantine import ActionResult, get_recipient_filter, sanitize_recipient_errors
from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.trash import Deletion, Trash

_CLAIM_SECONDS = 60


def move_to_trash(
    settings: Settings,
    ids: Iterable[str],
    recipients: Sequence[bytes] = (),
    *,
    user: str | None = None,
    recipient_terms: Sequence[str] = (),
) -> tuple[str, list[ActionResult]]:
    """Delete the copies that `release_messages` would select. Return the deletion's id, and a result for each id."""
    deletion_id, trash, results = os.urandom(8).hex(), Trash(settings, user), []
    addresses = get_recipient_filter(user) or recipients
    with suppress(MailfilterError):  # the next deletion or `expire` retries
        trash.purge()
    with Quarantine(settings).begin_batch() as quarantine, trash.begin_batch():
        for id in dict.fromkeys(ids):
            try:
                with sanitize_recipient_errors(id, user):
                    message, raw = quarantine.claim(id, _CLAIM_SECONDS, addresses, recipient_terms)
                deleted_recipients: list[bytes] = []
                try:
                    copies = message.select_recipients(addresses, recipient_terms)
                    trash.add(deletion_id, message._replace(recipients=copies), raw)
                    deleted_recipients = copies
                finally:
                    quarantine.finish_claim(message, deleted_recipients)
                results.append(ActionResult(id, deleted_recipients))
            except MailfilterError as error:
                results.append(ActionResult(id, error=error))
    return deletion_id, results


def list_deletions(settings: Settings, user: str | None, deletion_id: str | None = None) -> list[Deletion]:
    """Return the deletions that `user` can undo, newest first. `deletion_id` selects one."""
    return Trash(settings, user).list_deletions(deletion_id)


def restore_deletion(settings: Settings, deletion_id: str, user: str | None) -> list[ActionResult]:
    """Restore the copies of a deletion by `user`. Return no results if it has expired or was already undone."""
    trash, results = Trash(settings, user), []
    messages = [message for deletion in trash.list_deletions(deletion_id) for message in deletion.messages]
    with trash.begin_batch():
        for message in messages:
            try:
                if (raw := trash.read_raw_message(message.id)) is not None:
                    Quarantine(settings).restore(message, raw)
                    trash.remove(deletion_id, message.id)
                    results.append(ActionResult(message.id, message.recipients))
            except MailfilterError as error:
                results.append(ActionResult(message.id, error=error))
    return results
