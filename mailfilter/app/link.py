"""Creates, verifies and revokes the signed sign-in links for the web pages. Raises MailfilterError.

Links are stateless: one can be opened repeatedly, and can be revoked before it expires only by replacing the key.
"""

import re
import time
from contextlib import suppress
from hashlib import sha256
from typing import Literal, NamedTuple

from itsdangerous import BadData, URLSafeSerializer

from mailfilter.config.input_method import normalize_typed_address
from mailfilter.config.settings import Settings
from mailfilter.errors import ConfigError, MailfilterError
from mailfilter.message.address import fold_address
from mailfilter.store.files import write_atomically
from mailfilter.store.signing_key import load_key, load_or_create_key

USER_LINK_TTL_SECONDS = 7 * 86400
ADMIN_LINK_TTL_SECONDS = 12 * 3600
LINK_PATH = "/open"

# A token is valid only for its own purpose, so a form token cannot be used to sign in.
type TokenPurpose = Literal["link", "cookie", "form"]

_URL_FILE_NAME = "web.url"
_ADDRESS_PATTERN = re.compile(r"[^\s<>@]{1,200}@[^\s<>@]{1,255}")


class AccessGrant(NamedTuple):
    """`user` is one lowercase envelope address, or None for the admin. `expires_at` is in Unix seconds."""

    user: str | None
    expires_at: int


class TokenSigner:
    def __init__(self, key: bytes) -> None:
        self._serializer = URLSafeSerializer(key, signer_kwargs={"digest_method": sha256})

    def sign(self, grant: AccessGrant, purpose: TokenPurpose) -> str:
        return self._serializer.dumps(grant, purpose)

    def verify(self, token: str, purpose: TokenPurpose) -> AccessGrant | None:
        """Return the grant in `token`, or None if it is forged, altered, revoked or expired."""
        try:
            grant = AccessGrant(*self._serializer.loads(token.encode(errors="replace"), purpose))
        except BadData:
            return None
        # One signature has several Base64 encodings. Accept only the canonical one.
        return grant if grant.expires_at > time.time() and token == self.sign(grant, purpose) else None

    def create_link(self, url: str, user: str | None) -> str:
        expires_at = int(time.time()) + (ADMIN_LINK_TTL_SECONDS if user is None else USER_LINK_TTL_SECONDS)
        return f"{url}{LINK_PATH}?key={self.sign(AccessGrant(user, expires_at), 'link')}"


def load_signer(settings: Settings) -> TokenSigner | None:
    """Return None until the first link is created. The key is never cached, so that revocation is immediate."""
    key = load_key(settings)
    return TokenSigner(key) if key else None


def load_or_create_signer(settings: Settings) -> TokenSigner:
    return load_signer(settings) or TokenSigner(load_or_create_key(settings))


def create_sign_in_link(settings: Settings, user: str | None = None) -> str:
    url, address = get_web_url(settings), None if user is None else parse_envelope_address(user, settings)
    return load_or_create_signer(settings).create_link(url, address)


def revoke_links(settings: Settings) -> None:
    """Invalidate all links and sessions by replacing the signing key."""
    load_or_create_key(settings, replace=True)


def get_web_url(settings: Settings) -> str:
    if url := get_configured_url(settings):
        return url
    with suppress(FileNotFoundError):
        return (settings.home / _URL_FILE_NAME).read_text()
    raise ConfigError("a link needs the address of the pages: set web_url, or run `mailfilter serve --web ADDR`")


def get_configured_url(settings: Settings) -> str:
    """Return `web_url`, or else the listener's address, or "" if a browser cannot open that."""
    if settings.web_url or not settings.web or settings.web.path:
        return settings.web_url
    loopback_by_wildcard = {"0.0.0.0": "127.0.0.1", "::": "::1"}
    return f"http://{settings.web._replace(host=loopback_by_wildcard.get(settings.web.host, settings.web.host))}"


def record_url(settings: Settings) -> None:
    """Store the daemon's URL for `link` and `digest`, which cannot see an address that was given as a flag."""
    if url := get_configured_url(settings):
        with suppress(OSError, MailfilterError), write_atomically(settings.home / _URL_FILE_NAME) as file:
            file.write(url.encode())


def parse_envelope_address(user: str, settings: Settings) -> str:
    """Validate and normalize `user`. Keep any `+extension`, since a link covers exactly one address."""
    address = fold_address(normalize_typed_address(user))
    if "@" not in address and settings.local_domains:
        address += f"@{settings.local_domains[0]}"
    if not (_ADDRESS_PATTERN.fullmatch(address) and address.isprintable()):
        raise MailfilterError(f"--for needs one address, such as li@example.org, and {user!r} is not one")
    return address
