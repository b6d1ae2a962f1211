"""The route table, with the role that each route requires."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from mailfilter.app.link import LINK_PATH
from mailfilter.engine import Filter
from mailfilter.web import admin, message_test, preferences, quarantine, review, rules, sign_in
from mailfilter.web.context import PageError, RequestContext, create_endpoint, render_error_page
from mailfilter.web.middleware import SecurityMiddleware

_FORM_METHODS = ["GET", "POST"]
_MAX_LINK_REQUEST_SIZE = 4 << 10


def create_application(engine: Filter) -> SecurityMiddleware:
    routes = [
        Route("/", create_endpoint(sign_in.handle_index, None)),
        Route(LINK_PATH, create_endpoint(sign_in.handle_link, None, _MAX_LINK_REQUEST_SIZE), methods=_FORM_METHODS),
        Route("/held", create_endpoint(quarantine.handle_quarantine_list, "user"), methods=_FORM_METHODS),
        Route("/held/{id}", create_endpoint(quarantine.handle_quarantined_message, "user")),
        Route("/preferences", create_endpoint(preferences.handle_preferences, "user"), methods=_FORM_METHODS),
        Route("/sign-out", create_endpoint(sign_in.handle_sign_out, "user"), methods=["POST"]),
        Route("/admin", create_endpoint(admin.handle_overview, "admin")),
        Route("/admin/history", create_endpoint(admin.handle_history, "admin"), methods=_FORM_METHODS),
        Route("/admin/quarantine", create_endpoint(quarantine.handle_quarantine_list, "admin"), methods=_FORM_METHODS),
        Route("/admin/quarantine/{id}", create_endpoint(quarantine.handle_quarantined_message, "admin")),
        Route("/admin/rules", create_endpoint(rules.handle_rules, "admin")),
        Route("/admin/review", create_endpoint(review.handle_review, "admin"), methods=_FORM_METHODS),
        Route("/admin/review/{id}", create_endpoint(review.handle_example, "admin")),
        Route(
            "/admin/try",
            create_endpoint(message_test.handle_message_test, "admin", message_test.MAX_REQUEST_SIZE),
            methods=_FORM_METHODS,
        ),
        Route("/admin/revoke", create_endpoint(sign_in.handle_revoke, "admin"), methods=["POST"]),
        Route("/admin/sign-out", create_endpoint(sign_in.handle_sign_out, "admin"), methods=["POST"]),
        Mount("/static", StaticFiles(packages=[(__package__, "static")])),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _handle_http_exception})
    app.router.redirect_slashes = False  # its redirects ignore `web_url`
    app.state.engine = engine
    app.state.link_mailer = sign_in.LinkMailer(engine)
    return SecurityMiddleware(app, engine.settings)


def _handle_http_exception(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = render_error_page(RequestContext(request, "/"), PageError(error.status_code, "not-found"))
    response.headers.update(error.headers or {})
    return response
