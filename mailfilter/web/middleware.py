"""ASGI middleware that checks each request's peer address and Host, and adds security headers to each response.

An unhandled exception gives a plain 500 and one log line, which quotes neither the request nor any mail.
"""

from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mailfilter.config.settings import Settings
from mailfilter.server.service import is_allowed_peer
from mailfilter.server.telemetry import log

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "X-Robots-Tag": "noindex",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def get_path_prefix(settings: Settings) -> str:
    return urlsplit(settings.web_url).path


def is_allowed_host(authority: str, settings: Settings) -> bool:
    """Return whether `authority` names this server, on any port. Rejecting other names prevents DNS rebinding."""
    names = {"localhost", "127.0.0.1", "::1", _parse_host_name(urlsplit(settings.web_url).netloc)}
    return _parse_host_name(authority) in (names | {settings.web.host.lower() if settings.web else ""}) - {""}


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        # A proxy may pass the path of `web_url` on, or strip it.
        prefix = get_path_prefix(self._settings)
        if f"{scope['path']}/".startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix) or "/"}
        try:
            await (self._check_request(scope) or self._app)(scope, receive, send_with_headers)
        except Exception as error:  # Starlette has already sent the 500
            log.write_line(f"web: {log.describe_exception(error)}")

    def _check_request(self, scope: Scope) -> PlainTextResponse | None:
        peer = scope.get("client")  # there is none on a Unix socket
        if peer and not is_allowed_peer(peer[0], self._settings):
            return PlainTextResponse("This address may not connect; see the setting `networks`.\n", 403)
        if not is_allowed_host(Headers(scope=scope).get("host", ""), self._settings):
            return PlainTextResponse("These pages are not served under this name; see the setting `web_url`.\n", 400)
        return None


def _parse_host_name(authority: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(f"//{authority}")
        if parts.netloc == authority and "@" not in authority:
            return parts.hostname or ""
    return ""
