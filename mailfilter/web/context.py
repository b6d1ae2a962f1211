"""Builds a RequestContext (user, language and form) for each request, and renders a PageError as an error page.

A route that has a role reads its form only after the cookie is verified. Handlers run in threads, because they
block on the database.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple
from urllib.parse import urlencode

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response

from mailfilter.app.inspection import get_known_signals
from mailfilter.app.link import AccessGrant, TokenSigner, load_signer
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.server.telemetry import log
from mailfilter.store.quarantine.trash import Deletion
from mailfilter.store.rule_hits import list_rule_names
from mailfilter.web.language import Translator, select_language
from mailfilter.web.middleware import get_path_prefix, is_allowed_host
from mailfilter.web.rendering import render_template
from mailfilter.web.sessions import ACCOUNT_PARAMETER, Sessions, compute_account_key, read_sessions

type AccessRole = Literal["admin", "user"]

HOME_PATHS: dict[AccessRole, str] = {"admin": "/admin", "user": "/held"}
MAX_FORM_SIZE = 256 << 10
MAX_FORM_FIELD_COUNT = 500
FORM_READ_TIMEOUT = 120


class PageError(Exception):
    """Ends a request with an error page. `kind` selects the text in `error.html`."""

    def __init__(self, status: int, kind: str, detail: str = "") -> None:
        self.status, self.kind, self.detail = status, kind, detail


class Notice(NamedTuple):
    """The result of an action. `details` has lines about individual messages. `deletion` can be undone."""

    kind: Literal["success", "warning", "error"]
    text: str
    details: tuple[str, ...] = ()
    deletion: Deletion | None = None


@dataclass
class RequestContext:
    """The state of one request. `path` excludes the path of `web_url`. `access` is None until sign-in succeeds."""

    request: Request
    path: str
    access: AccessGrant | None = None
    sessions: Sessions = field(default_factory=Sessions)
    form_token: str = ""
    form: FormData = field(default_factory=FormData)
    notices: list[Notice] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.engine: Filter = self.request.app.state.engine
        self.settings = self.engine.settings
        self.translate = Translator(select_language(self.request.headers.get("accept-language", "")))

    @property
    def role(self) -> AccessRole:
        return "admin" if self.user is None else "user"

    @property
    def user(self) -> str | None:
        """The user's address, or None for the admin. Raises PageError without sign-in, which must not mean admin."""
        if self.access is None:
            raise PageError(403, "unauthenticated")
        return self.access.user

    @property
    def account_key(self) -> str:
        """The value of ACCOUNT_PARAMETER that selects the signed-in address, or "" if URLs need none."""
        user = self.access.user if self.access else None
        return "" if user is None or user == self.sessions.default_user else compute_account_key(user)

    def get_query_parameter(self, name: str) -> str:
        return self.request.query_params.get(name, "").strip()

    def get_form_value(self, name: str) -> str:
        return next(iter(self.get_form_values(name)), "")

    def get_form_values(self, name: str) -> list[str]:
        return [value for value in self.form.getlist(name) if isinstance(value, str)]

    def build_url(self, path: str, **query: str) -> str:
        """Return the URL of `path` for the signed-in address. Empty values in `query` are omitted."""
        if not path.startswith("/static/"):
            query = {ACCOUNT_PARAMETER: self.account_key} | query
        query_string = urlencode({name: value for name, value in query.items() if value})
        return f"{get_path_prefix(self.settings)}{path}{'?' * bool(query_string)}{query_string}"

    def render_page(self, template: str, status: int = 200, **values: object) -> HTMLResponse:
        values |= {
            "request_context": self,
            "url": self.build_url,
            "get_known_signals": get_known_signals,
            "list_rule_names": list_rule_names,
            "time_zone": time.strftime("%Z"),
        }
        return HTMLResponse(render_template(template, self.translate.language, **values), status)

    def report_detail(self, detail: str) -> str:
        """Log `detail`, which is English and may name a file. Return it for the admin's English pages, or else ""."""
        log.write_line(f"web: {detail}")
        return detail if self.role == "admin" and self.translate.language == "en" else ""

    def report_error(self, text: str, error: MailfilterError) -> Notice:
        return Notice("error", text, tuple(filter(None, [self.report_detail(str(error))])))

    def load_sessions(self) -> None:
        if self.request.cookies and self._signer:
            self.sessions = read_sessions(self.request.cookies, self._signer)

    def sign_in(self, grant: AccessGrant) -> None:
        """Set `access` to the verified `grant`."""
        if not self._signer:
            raise PageError(403, "unauthenticated")
        self.access, self.form_token = grant, self._signer.sign(grant, "form")

    def require_role(self, role: AccessRole) -> None:
        self.load_sessions()
        user_grants = self.sessions.user_grants
        account_key = self.get_query_parameter(ACCOUNT_PARAMETER) or next(iter(user_grants), "")
        if not (grant := self.sessions.admin_grant if role == "admin" else user_grants.get(account_key)):
            raise PageError(403, "unauthenticated")
        self.sign_in(grant)

    def require_form_token(self) -> None:
        """Raise PageError unless the form's CSRF token was issued to one of this browser's sessions, and select it."""
        grant = self._signer.verify(self.get_form_value("token"), "form") if self._signer else None
        if grant and grant.user and self.user and (key := compute_account_key(grant.user)) in self.sessions.user_grants:
            self.sign_in(self.sessions.user_grants[key])
        if grant is None or grant.user != self.user:
            raise PageError(403, "invalid-form")

    async def read_form(self, max_size: int) -> None:
        """Read a same-origin form of at most `max_size` bytes, or raise PageError."""
        headers = self.request.headers
        # Same-origin forms are sent with `Origin: null`, because of the `no-referrer` policy.
        origin = headers.get("origin", "null")
        is_cross_origin = origin != "null" and not is_allowed_host(origin.partition("://")[2], self.settings)
        if is_cross_origin or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise PageError(403, "invalid-form")
        if "transfer-encoding" in headers:  # otherwise the HTTP server limits the body to Content-Length
            raise PageError(411, "bad-request")
        if int(headers.get("content-length", 0)) > max_size:
            raise PageError(413, "too-large")
        try:
            async with asyncio.timeout(FORM_READ_TIMEOUT):
                self.form = await self.request.form(
                    max_files=1, max_fields=MAX_FORM_FIELD_COUNT, max_part_size=max_size
                )
        except HTTPException, ClientDisconnect, TimeoutError, ValueError:
            raise PageError(400, "bad-request") from None

    @cached_property
    def _signer(self) -> TokenSigner | None:
        return load_signer(self.settings)


type PageHandler = Callable[[RequestContext], Response]


def create_endpoint(
    handler: PageHandler, role: AccessRole | None, max_form_size: int = MAX_FORM_SIZE
) -> Callable[[Request], Awaitable[Response]]:
    """Wrap `handler` as a Starlette endpoint. If `role` is None, it needs no sign-in and no CSRF token."""

    async def handle_request(request: Request) -> Response:
        context = RequestContext(request, request.scope["path"])
        try:
            if role:
                await run_in_threadpool(context.require_role, role)
            if request.method == "POST":
                await context.read_form(max_form_size)
                if role:
                    context.require_form_token()
            return await run_in_threadpool(handler, context)
        except PageError as error:
            return render_error_page(context, error)
        except MailfilterError as error:
            return render_error_page(context, _to_page_error(context, error))
        finally:
            await request.close()

    return handle_request


def render_error_page(context: RequestContext, error: PageError) -> Response:
    return context.render_page("error.html", error.status, kind=error.kind, detail=error.detail)


def _to_page_error(context: RequestContext, error: MailfilterError) -> PageError:
    """Convert `error` to a PageError. Its text may name a file or a database, so only the admin and the log get it."""
    if type(error) is MailfilterError and context.access:  # invalid input, such as a search that is too long
        return PageError(400, "bad-request", str(error))
    log.write_line(f"web: {error}")
    is_admin = context.access and context.role == "admin"
    return PageError(503 if isinstance(error, TemporaryError) else 500, "unavailable", str(error) if is_admin else "")
