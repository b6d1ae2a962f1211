"""Describes the failures of a quarantine action in the page's language, and logs their full text. Never raises."""

import re
from collections import defaultdict
from contextlib import suppress

from mailfilter.app.quarantine import ActionResult, read_quarantined
from mailfilter.app.release import AdminOnlyError
from mailfilter.delivery.replies import Reply
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.server.telemetry import log
from mailfilter.store.db.connection import OutOfSpaceError
from mailfilter.store.quarantine.rows import AlreadyClaimedError, NotQuarantinedError
from mailfilter.web.context import Notice, RequestContext

_MAX_SUBJECT_LENGTH = 80
# The subject and detail of an enhanced status code (RFC 3463).
_ENHANCED_STATUS_PATTERN = re.compile(r"\d{3}[ -][45]\.(\d{1,3})\.(\d{1,3})\b")


def build_failure_notices(context: RequestContext, results: list[ActionResult]) -> list[Notice]:
    """Build one notice per failure cause, listing the affected messages."""
    _ = context.translate
    details_by_cause = defaultdict[str, list[str]](list)
    for result in results:
        match result.error:
            case None:
                continue
            case NotQuarantinedError():
                details_by_cause[_("No longer quarantined: it was released, deleted or expired already.")] += []
                continue
            case AdminOnlyError():
                cause, detail = _("Still quarantined: only the admin can release mail with a dangerous attachment."), ""
            case AlreadyClaimedError():
                cause, detail = _("This is still being released. Look again in a few minutes."), ""
            case error:
                cause, detail = _describe_outcome(context, result), _describe_error(context, result, error)
        details_by_cause[cause].append(" — ".join(filter(None, (_read_subject(context, result.id), detail))))
    notices = [Notice("error", cause, tuple(filter(None, lines))) for cause, lines in details_by_cause.items()]
    if warnings := [context.report_detail(result.warning) for result in results if result.warning]:
        notices.append(Notice("warning", _("The filter could not record all of this."), tuple(filter(None, warnings))))
    return notices


def _describe_outcome(context: RequestContext, result: ActionResult) -> str:
    _ = context.translate
    if result.completed_recipients:
        return _("This was only partly done.")
    if isinstance(result.error, TemporaryError):
        return _("That failed temporarily, so the mail is still quarantined. Try again later.")
    return _("That was refused, so the mail is still quarantined.")


def _describe_error(context: RequestContext, result: ActionResult, error: MailfilterError) -> str:
    _ = context.translate
    if not result.rejections:
        detail = context.report_detail(str(error))
        return detail or (_("The server's disk is full.") if isinstance(error, OutOfSpaceError) else "")
    log.write_line(f"web: {error}")
    descriptions = dict.fromkeys(_describe_reply(context, reply) for reply in result.rejections)
    return " ".join([*descriptions, *([f"[{context.settings.relay}]"] if context.user is None else [])])


def _describe_reply(context: RequestContext, reply: Reply) -> str:
    """Explain `reply`. Quote it on an English page, and otherwise only if its status code has no explanation."""
    _, text = context.translate, str(reply)
    if text.startswith(f"451 4.4.1 {context.settings.relay}: "):  # from `deliver_message`, with the system's error
        return _("The mail server cannot be reached.")
    status_match = _ENHANCED_STATUS_PATTERN.match(text)
    match status_match.groups() if status_match else ():
        case "2", "2":
            explanation = _("The mailbox is full.")
        case ("1", "1" | "6") | ("2", "1"):
            explanation = _("The mailbox does not exist, or is disabled.")
        case ("2", "3") | ("3", "4"):
            explanation = _("The message is too large for the mail server.")
        case "7", _detail:
            explanation = _("The mail server's policy does not permit it.")
        case "3" | "4", _detail:
            explanation = _("The mail server has a fault.")
        case _:
            return _("The mail server replied: {reply}", reply=text)
    return f"{explanation} ({text if _.language == 'en' else reply.code})"


def _read_subject(context: RequestContext, id: str) -> str:
    with suppress(MailfilterError):
        return read_quarantined(context.settings, id, user=context.user).quarantined.subject[:_MAX_SUBJECT_LENGTH]
    return ""
