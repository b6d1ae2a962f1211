"""Reads and writes the sign-in cookies. An invalid cookie is ignored, so nothing here raises.

A browser has one cookie for the admin and one for each address. A URL selects an address by ACCOUNT_PARAMETER, so that
each tab keeps its own. A URL without it selects the default address, which is the first that was signed in.
"""

import re
import time
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple

from starlette.responses import Response

from mailfilter.app.link import AccessGrant, TokenSigner
from mailfilter.config.settings import Settings
from mailfilter.web.middleware import get_path_prefix

ACCOUNT_PARAMETER = "account"
# Keeps the Cookie field within a proxy's header limit.
MAX_ADDRESS_COUNT = 10

_ADMIN_COOKIE = "mailfilter-admin"
_DEFAULT_USER_COOKIE = "mailfilter-person"
_USER_COOKIE_PATTERN = re.compile(rf"{_DEFAULT_USER_COOKIE}(?:-[0-9a-f]+)?")


class Sessions(NamedTuple):
    """The valid cookies of a request. `user_grants` is keyed by account key, with the default address first."""

    admin_grant: AccessGrant | None = None
    user_grants: Mapping[str, AccessGrant] = {}
    default_user: str | None = None


def compute_account_key(user: str) -> str:
    """Return an identifier for the address `user` that keeps it out of URLs and is valid in a cookie name."""
    return sha256(user.encode(errors="replace")).hexdigest()[:16]


def read_sessions(cookies: Mapping[str, str], signer: TokenSigner) -> Sessions:
    admin_grant = signer.verify(cookies.get(_ADMIN_COOKIE, ""), "cookie")
    user_grants, default_user = {}, None
    for name in sorted(filter(_USER_COOKIE_PATTERN.fullmatch, cookies)):
        if (grant := signer.verify(cookies[name], "cookie")) and grant.user is not None:
            user_grants[compute_account_key(grant.user)] = grant
            default_user = grant.user if name == _DEFAULT_USER_COOKIE else default_user
    return Sessions(admin_grant if admin_grant and admin_grant.user is None else None, user_grants, default_user)


def add_session(sessions: Sessions, grant: AccessGrant) -> Sessions:
    """Return `sessions` with `grant`. Above MAX_ADDRESS_COUNT, drop the non-default address that expires first."""
    if grant.user is None:
        return sessions._replace(admin_grant=grant)
    user_grants = {**sessions.user_grants, compute_account_key(grant.user): grant}
    if len(user_grants) > MAX_ADDRESS_COUNT:
        evictable_keys = [
            key for key in user_grants if user_grants[key].user not in (grant.user, sessions.default_user)
        ]
        del user_grants[min(evictable_keys, key=lambda key: user_grants[key].expires_at)]
    return sessions._replace(user_grants=user_grants, default_user=sessions.default_user or grant.user)


def write_session_cookies(
    response: Response, settings: Settings, sessions: Sessions, grant: AccessGrant, signer: TokenSigner
) -> None:
    """Set the cookies of `grant`, which is one of `sessions`."""
    names = [_ADMIN_COOKIE] if grant.user is None else [_get_cookie_name(compute_account_key(grant.user))]
    if grant.user is not None and grant.user == sessions.default_user:
        names.append(_DEFAULT_USER_COOKIE)
    for name in names:
        _set_cookie(response, settings, name, signer.sign(grant, "cookie"), grant.expires_at - int(time.time()))


def delete_other_cookies(
    response: Response, settings: Settings, cookies: Mapping[str, str], sessions: Sessions
) -> None:
    """Delete each sign-in cookie in `cookies` that does not belong to `sessions`."""
    kept_names = {
        *map(_get_cookie_name, sessions.user_grants),
        sessions.admin_grant and _ADMIN_COOKIE,
        sessions.default_user and _DEFAULT_USER_COOKIE,
    }
    for name in cookies:
        if name not in kept_names and (name == _ADMIN_COOKIE or _USER_COOKIE_PATTERN.fullmatch(name)):
            _set_cookie(response, settings, name, "", 0)


def _get_cookie_name(account_key: str) -> str:
    return f"{_DEFAULT_USER_COOKIE}-{account_key}"


def _set_cookie(response: Response, settings: Settings, name: str, value: str, max_age: int) -> None:
    secure = settings.web_url.lower().startswith("https:")
    path = get_path_prefix(settings) or "/"
    response.set_cookie(name, value, max_age, path=path, secure=secure, httponly=True, samesite="lax")
