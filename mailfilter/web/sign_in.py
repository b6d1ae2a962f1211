"""Signs in from a link, signs out, and mails a new link to a user who requests one.

The response to such a request is the same for every address, and precedes the delivery, whose failure is only logged.
"""

import asyncio
import time

from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.responses import RedirectResponse, Response

from mailfilter.app.link import load_signer, revoke_links
from mailfilter.app.link_requests import LinkRateLimiter, send_requested_link
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.server.telemetry import log
from mailfilter.web import admin, quarantine
from mailfilter.web.context import HOME_PATHS, PageError, RequestContext, render_error_page
from mailfilter.web.digest import render_link_message
from mailfilter.web.sessions import Sessions, add_session, delete_other_cookies, write_session_cookies


class LinkMailer:
    """Sends requested links one at a time, so that a stalled next hop occupies only one thread."""

    def __init__(self, engine: Filter) -> None:
        self._engine = engine
        self._rate_limiter = LinkRateLimiter(engine.settings)
        self._lock = asyncio.Lock()

    async def send_if_allowed(self, typed_address: str) -> None:
        if address := self._rate_limiter.admit_request(typed_address, time.monotonic()):
            async with self._lock:
                try:
                    await run_in_threadpool(send_requested_link, self._engine, address, render_link_message)
                except MailfilterError as error:
                    log.write_line(f"web: cannot send a requested link: {error}")


def handle_index(context: RequestContext) -> Response:
    context.load_sessions()
    if grant := context.sessions.admin_grant or next(iter(context.sessions.user_grants.values()), None):
        context.sign_in(grant)
        return RedirectResponse(context.build_url(HOME_PATHS[context.role]), 303)
    raise PageError(403, "unauthenticated")


def handle_link(context: RequestContext) -> Response:
    """Render the home page without a redirect, so that the link works in a mail client that drops cookies."""
    context.path = "/"
    if context.request.method == "POST":
        return _handle_link_request(context)
    signer = load_signer(context.settings)
    if not signer or not (grant := signer.verify(context.get_query_parameter("key"), "link")):
        raise PageError(403, "invalid-link")
    context.load_sessions()
    context.sessions = add_session(context.sessions, grant)
    context.sign_in(grant)
    context.path = HOME_PATHS[context.role]
    response = admin.handle_overview(context) if context.role == "admin" else quarantine.handle_quarantine_list(context)
    write_session_cookies(response, context.settings, context.sessions, grant, signer)
    delete_other_cookies(response, context.settings, context.request.cookies, context.sessions)
    return response


def handle_sign_out(context: RequestContext, kind: str = "signed-out") -> Response:
    context.access, context.path = None, "/"
    response = render_error_page(context, PageError(200, kind))
    delete_other_cookies(response, context.settings, context.request.cookies, Sessions())
    return response


def handle_revoke(context: RequestContext) -> Response:
    revoke_links(context.settings)
    return handle_sign_out(context, "revoked")


def _handle_link_request(context: RequestContext) -> Response:
    mailer: LinkMailer = context.request.app.state.link_mailer
    response = render_error_page(context, PageError(200, "link-requested"))
    response.background = BackgroundTask(mailer.send_if_allowed, context.get_form_value("address"))
    return response
