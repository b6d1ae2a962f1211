"""Mails a sign-in link to a user who requests one, within rate limits. A failed delivery raises MailfilterError."""

from collections import deque
from collections.abc import Callable

from mailfilter.app.digest import send_own_message
from mailfilter.app.link import create_sign_in_link, parse_envelope_address
from mailfilter.config.settings import Settings
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.policy.digest_recipients import can_receive_digest
from mailfilter.policy.users import resolve_user

RATE_WINDOW_SECONDS = 3600
MAX_USER_REQUEST_COUNT = 3
MAX_SITE_REQUEST_COUNT = 100


class LinkRateLimiter:
    """Counts the admitted requests of the last RATE_WINDOW_SECONDS, in memory. Not thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._requests: deque[tuple[float, str]] = deque()

    def admit_request(self, typed_address: str, now: float) -> str:
        """Return the normalized address, or "" if it cannot receive a digest or a limit is reached."""
        try:
            address = parse_envelope_address(typed_address, self._settings)
        except MailfilterError:
            return ""
        while self._requests and self._requests[0][0] <= now - RATE_WINDOW_SECONDS:
            self._requests.popleft()
        user = resolve_user(address, self._settings)  # every `+extension` reaches the same mailbox
        if (
            not can_receive_digest(address.encode(), self._settings)
            or len(self._requests) >= MAX_SITE_REQUEST_COUNT
            or sum(requester == user for _, requester in self._requests) >= MAX_USER_REQUEST_COUNT
        ):
            return ""
        self._requests.append((now, user))
        return address


def send_requested_link(engine: Filter, address: str, compose: Callable[[str, str], bytes]) -> None:
    """Send `address` its link. `compose` builds the raw message from the address and the link."""
    reply = send_own_message(engine, address.encode(), compose(address, create_sign_in_link(engine.settings, address)))
    if not reply.ok:
        raise MailfilterError(f"the next hop did not accept it for {address}: {reply}")
