"""The quarantine pages. The admin sees all messages, and a user sees only their own copies.

The response to an action is the updated list, with notices of the result for each message.
"""

from contextlib import suppress
from functools import partial

from starlette.responses import Response

from mailfilter.app.inspection import InspectedMessage, inspect_quarantined
from mailfilter.app.quarantine import (
    DANGEROUS_SIGNALS,
    get_quarantine_position,
    search_quarantine,
    search_user_quarantine,
)
from mailfilter.app.trash import list_deletions
from mailfilter.errors import MailfilterError
from mailfilter.store.quarantine.rows import NotQuarantinedError
from mailfilter.web.context import PageError, RequestContext
from mailfilter.web.quarantine_actions import apply_quarantine_action
from mailfilter.web.search import load_list_page, parse_search_form
from mailfilter.web.sessions import ACCOUNT_PARAMETER


def handle_quarantine_list(context: RequestContext) -> Response:
    (filters, query), settings, user = parse_search_form(context), context.settings, context.user
    if context.request.method == "POST":
        context.notices += apply_quarantine_action(context, query.recipients)
    page = load_list_page(
        context,
        partial(search_quarantine, settings, query)
        if user is None
        else partial(search_user_quarantine, settings, user, query),
        partial(get_quarantine_position, settings, user, query),
    )
    deletions = []
    try:
        deletions = list_deletions(settings, user)
    except MailfilterError as error:  # releases must still work
        _ = context.translate
        context.notices.append(context.report_error(_("The deleted mail cannot be read."), error))
    return context.render_page(
        "quarantine.html",
        page=page,
        filters=filters,
        dangerous_signals=DANGEROUS_SIGNALS,
        deletions=deletions,
    )


def handle_quarantined_message(context: RequestContext) -> Response:
    """The query string describes the list that the message was opened from: its search, its page and the `row`."""
    message, (filters, query) = _inspect_requested_message(context), parse_search_form(context)
    assert message.quarantined
    location = {name: context.get_query_parameter(name) for name in ("after", "list", "row")}
    matching_recipients = []
    with suppress(NotQuarantinedError):
        matching_recipients = message.quarantined.select_recipients((), query.recipients)
    return context.render_page(
        "quarantined_message.html",
        message=message,
        filters=filters,
        location=location,
        matching_recipients=matching_recipients,
    )


def _inspect_requested_message(context: RequestContext) -> InspectedMessage:
    """If the URL selects no address, sign in as whichever of the browser's addresses has the message."""
    assert context.access
    can_switch = context.role == "user" and not context.get_query_parameter(ACCOUNT_PARAMETER)
    for grant in context.sessions.user_grants.values() if can_switch else [context.access]:
        with suppress(NotQuarantinedError):
            message = inspect_quarantined(context.engine, context.request.path_params["id"], grant.user)
            context.sign_in(grant)
            return message
    raise PageError(404, "not-quarantined")
