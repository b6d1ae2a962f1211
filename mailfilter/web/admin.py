"""The admin's pages: the overview and the history."""

import time
from functools import partial

from starlette.responses import Response

from mailfilter.app.copy_states import group_copies_by_state
from mailfilter.app.history import get_history_position, search_history
from mailfilter.app.report import build_report
from mailfilter.app.status import get_status
from mailfilter.errors import MailfilterError
from mailfilter.web.context import Notice, RequestContext
from mailfilter.web.quarantine_actions import apply_quarantine_action
from mailfilter.web.search import load_list_page, parse_search_form


def handle_overview(context: RequestContext) -> Response:
    """Render the overview. If a store fails, render the rest, since the page is needed most then."""
    _, week = context.translate, None
    try:
        week = build_report(context.settings)
    except MailfilterError as error:
        context.notices.append(Notice("error", _("The week's statistics cannot be read."), (str(error),)))
    max_daily_count = max(day.delivered + day.caught for day in week.days.values()) if week else 0
    return context.render_page(
        "overview.html",
        filter_status=get_status(context.engine),
        week=week,
        max_daily_count=max_daily_count or 1,
        now=time.time(),
    )


def handle_history(context: RequestContext) -> Response:
    """Render the history. A message that was opened from it submits its form here."""
    (filters, query), settings = parse_search_form(context), context.settings
    if context.request.method == "POST":
        context.notices += apply_quarantine_action(context, query.recipients)
    page = load_list_page(
        context,
        partial(search_history, settings, query, disagreements_only="disagreed" in filters),
        partial(get_history_position, settings, query, disagreements_only="disagreed" in filters),
    )
    copies_by_entry = {}
    try:
        copies_by_entry = group_copies_by_state(settings, page.items)
    except MailfilterError as error:
        _ = context.translate
        context.notices.append(context.report_error(_("The quarantine cannot be read."), error))
    return context.render_page("history.html", page=page, filters=filters, copies_by_entry=copies_by_entry)
