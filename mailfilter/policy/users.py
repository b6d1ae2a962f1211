"""Maps logins and addresses to user names, so that a user's feedback applies to their mail. Never raises."""

import os
import pwd
from functools import lru_cache

from mailfilter.config.input_method import normalize_typed_address
from mailfilter.config.settings import Settings
from mailfilter.message.address import decode_idna, normalize_address, split_address

ADMIN_USER = ""


def resolve_user(name: str | bytes, settings: Settings) -> str:
    """Return the normalized address for `name`, without `+extension` or `xn--` labels, or ADMIN_USER.

    A bare login is qualified with the first of `local_domains`. root and the owner of the home are ADMIN_USER.
    """
    text = normalize_address(name)
    if not text.isascii():
        text = normalize_address(normalize_typed_address(text))
    if "@" in text:
        return text
    if text in ("", "root") or text == _get_home_owner(settings):
        return ADMIN_USER
    return f"{text}@{decode_idna(settings.local_domains[0])}" if settings.local_domains else text


def list_user_names(recipient: bytes, settings: Settings) -> list[str]:
    """Return the user names that `recipient` may have. Without `local_domains`, these include the bare login."""
    user = resolve_user(recipient, settings)
    return [user, split_address(user)[0]] if "@" in user and not settings.local_domains else [user]


def _get_home_owner(settings: Settings) -> str:
    try:
        return _lookup_login(settings.home.stat().st_uid)
    except OSError:
        return _lookup_login(os.geteuid())


@lru_cache(maxsize=8)
def _lookup_login(uid: int) -> str:
    """Return the login of `uid`. Cached, because the lookup may query a directory server."""
    try:
        return pwd.getpwuid(uid).pw_name.lower()
    except KeyError:
        return ""
