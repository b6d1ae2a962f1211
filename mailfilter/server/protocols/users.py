"""Resolves the user of a spamd request from its `User` field and the client's UID."""

import os
import pwd

from mailfilter.config.settings import Settings
from mailfilter.message.address import split_address
from mailfilter.message.envelope import Envelope, parse_recorded_envelope
from mailfilter.policy.users import ADMIN_USER, resolve_user

# Values that Exim, Haraka and similar clients send when a request is for no particular user.
_PLACEHOLDER_USERS = frozenset(
    ("nobody", "default", "defang", "spamd", "debian-spamd", "debian-exim", "amavis", "vmail")
)
_MIN_REGULAR_USER_UID = 1000
_MAX_NAME_LENGTH = 320


def build_request_envelope(raw: bytes, user: str, settings: Settings) -> Envelope:
    """Build the envelope of a request whose `User` field is `user`.

    An address is the recipient. A login name may be just spamc's caller, so a recipient in the header takes precedence.
    """
    resolved_user = _resolve_request_user(user, settings)
    if resolved_user and "@" in user:
        return parse_recorded_envelope(raw, user[:_MAX_NAME_LENGTH])
    recorded_envelope = parse_recorded_envelope(raw)
    return (
        recorded_envelope
        if recorded_envelope.recipients or not resolved_user
        else parse_recorded_envelope(raw, resolved_user)
    )


def resolve_labeler(user: str, uid: int | None, settings: Settings) -> str | None:
    """Return the labeler of a training request, or None if the client may not act as `user`.

    `uid` is the client's UID on a Unix socket, and None on TCP. An interactive account trains only as its own user.
    A service account, such as the mail server's, acts for many users and may name any of them.
    """
    resolved_user, login = _resolve_request_user(user, settings), _get_interactive_login(uid)
    if (login_user := resolve_user(login, settings)) == ADMIN_USER:
        return resolved_user
    if not user:
        return login_user
    # The same login name in another of the site's domains is also accepted.
    return resolved_user if resolved_user == login_user or split_address(resolved_user)[0] == login.lower() else None


def _resolve_request_user(user: str, settings: Settings) -> str:
    return (
        ADMIN_USER
        if not user or user.lower() in _PLACEHOLDER_USERS
        else resolve_user(user[:_MAX_NAME_LENGTH], settings)
    )


def _get_interactive_login(uid: int | None) -> str:
    """Return the login name of `uid` if it is an interactive account, or "" for a service account."""
    if uid is None or uid < _MIN_REGULAR_USER_UID:
        return ""
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        return ""
    has_shell = os.path.basename(account.pw_shell) not in ("nologin", "false")
    return account.pw_name if has_shell and account.pw_name.lower() not in _PLACEHOLDER_USERS else ""
