"""Identifies the login that submitted a message, and whether that login is blocked. Pure, and never raises."""

from functools import lru_cache

from mailfilter.config.settings import Settings
from mailfilter.message.address import normalize_domain, split_address
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers import trace
from mailfilter.policy.users import resolve_user


def find_login(raw: bytes, envelope: Envelope, settings: Settings) -> str:
    """Return the login as a user name, so that all spellings of one account are equal, or "" if it is unknown."""
    login = envelope.login
    if not login and envelope.has_received_field:
        login = trace.parse_login(trace.get_server_received_value(raw) or b"")
    return login and (resolve_user(login, settings) or login.lower())


def is_login_blocked(login: str, settings: Settings) -> bool:
    """Return whether all mail of `login`, a result of `find_login`, is refused. Domain entries never match."""
    return settings.divert_authenticated and login in _get_blocked_addresses(settings)


@lru_cache(maxsize=8)
def _get_blocked_addresses(settings: Settings) -> frozenset[str]:
    entries = map(split_address, settings.block_senders)
    return frozenset(f"{local_part}@{normalize_domain(domain)}" for local_part, domain in entries if local_part)
