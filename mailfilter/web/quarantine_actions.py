"""Applies a submitted quarantine form, and returns notices of the result. An invalid form raises PageError."""

from collections.abc import Sequence
from contextlib import suppress

from mailfilter.app.copy_states import find_recently_released
from mailfilter.app.quarantine import ActionResult, get_recipient_filter
from mailfilter.app.release import release_messages
from mailfilter.app.train import learn_quarantined
from mailfilter.app.trash import list_deletions, move_to_trash, restore_deletion
from mailfilter.errors import MailfilterError
from mailfilter.store.quarantine.rows import NotQuarantinedError
from mailfilter.web.context import Notice, PageError, RequestContext
from mailfilter.web.failure_notices import build_failure_notices


def apply_quarantine_action(context: RequestContext, recipient_terms: Sequence[str]) -> list[Notice]:
    """`recipient_terms` is the list's recipient search. It limits the action, unless the form's `copy` overrides it."""
    _, user = context.translate, context.user
    action, ids = context.get_form_value("action"), context.get_form_values("id")
    if action == "undo":
        return _restore_deletion(context)
    if not ids:
        return [Notice("warning", _("Nothing was selected. Select the messages first."))]
    copies = [value for value in context.get_form_values("copy") if value and user is None]
    recipient_terms = () if copies else recipient_terms
    try:  # an address may contain any bytes, so the form encodes it in hex
        recipients = [bytes.fromhex(value) for value in copies if value != "all"]
    except ValueError:
        raise PageError(400, "bad-request") from None
    deletion = None
    if action == "release":
        results = release_messages(context.engine, ids, recipients, user=user, recipient_terms=recipient_terms)
        text = _("Released {n} message for delivery.|Released {n} messages for delivery.", n=_count_successes(results))
    elif action == "delete":
        deletion_id, results = move_to_trash(
            context.settings, ids, recipients, user=user, recipient_terms=recipient_terms
        )
        if _count_successes(results):
            deletion = next(iter(list_deletions(context.settings, user, deletion_id)), None)
        text = _(
            "Deleted {n} message. You can undo this for a day.|Deleted {n} messages. You can undo this for a day.",
            n=_count_successes(results),
        )
    elif action == "spam" and user is None:
        results = learn_quarantined(context.engine, ids, spam=True)
        text = _("Learned {n} message as spam.|Learned {n} messages as spam.", n=_count_successes(results))
    elif action == "ham" and user is None:
        results = learn_quarantined(context.engine, ids, spam=False)
        text = _(
            "Learned {n} message as ham. It stays quarantined until released.|"
            "Learned {n} messages as ham. They stay quarantined until released.",
            n=_count_successes(results),
        )
    else:
        raise PageError(400, "bad-request")
    notices = [Notice("success", text, deletion=deletion)] if _count_successes(results) else []
    if released_ids := _find_released_ids(context, results, get_recipient_filter(user) or recipients, recipient_terms):
        text = _("{n} message was already released.|{n} messages were already released.", n=len(released_ids))
        notices.append(Notice("success" if action == "release" else "warning", text))
    return notices + build_failure_notices(context, [result for result in results if result.id not in released_ids])


def _restore_deletion(context: RequestContext) -> list[Notice]:
    _ = context.translate
    results = restore_deletion(context.settings, context.get_form_value("deletion"), context.user)
    if not results:
        return [Notice("warning", _("Nothing was restored: that deletion is over a day old, or was already undone."))]
    notices = []
    if count := _count_successes(results):
        notices.append(Notice("success", _("Restored {n} message.|Restored {n} messages.", n=count)))
    for result in results:
        if result.error:
            return [
                *notices,
                context.report_error(_("Some mail could not be restored. Try again later."), result.error),
            ]
    return notices


def _find_released_ids(
    context: RequestContext, results: list[ActionResult], addresses: Sequence[bytes], recipient_terms: Sequence[str]
) -> set[str]:
    """Return the ids that are missing because an earlier request, such as the first of two clicks, released them."""
    with suppress(MailfilterError):  # the history is optional
        if missing_ids := [result.id for result in results if isinstance(result.error, NotQuarantinedError)]:
            return find_recently_released(context.settings, missing_ids, addresses, recipient_terms)
    return set()


def _count_successes(results: list[ActionResult]) -> int:
    return sum(result.error is None for result in results)
