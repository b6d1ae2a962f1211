"""One connection to an IMAP server: verified TLS, and login by password or OAuth token.

A network failure raises TemporaryError, a refused command the error that `replies` selects, and any other failure
MailfilterError. No error message contains the password or token.
"""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from imapclient import IMAPClient, SocketTimeout
from imapclient.exceptions import IMAPClientAbortError, IMAPClientError, LoginError

from mailfilter import __version__
from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.sources.imap.credentials import load_credentials, run_token_command
from mailfilter.sources.imap.replies import build_refusal_error, is_overload_reply
from mailfilter.sources.imap.url import ImapUrl

# In seconds: for connecting, and for each read afterwards.
SOCKET_TIMEOUT = SocketTimeout(connect=20, read=60)
# OpenSSL's X509_V_ERR codes. The last group is for the strict RFC 5280 checks, which Python enables since 3.13.
_VALIDITY_PERIOD_CODES = (9, 10)
_HOST_MISMATCH_CODES = (62, 64)
_STRICT_CHECK_CODES = range(78, 95)


def is_session_failure(error: Exception) -> bool:
    """Return whether `error` concerns the whole session, and not only the folder that the command named."""
    return isinstance(error, IMAPClientAbortError) or is_overload_reply(error)


class ImapConnection:
    """`selected_folder` is the object that last selected a folder. `downloaded_bytes` counts message content."""

    client: Any = None
    selected_folder: object = None
    downloaded_bytes = 0

    def __init__(self, url: ImapUrl, settings: Settings, *, allow_shared_credentials: bool) -> None:
        self.url = url
        try:
            self._tls_context = ssl.create_default_context(cafile=settings.imap_ca_file)
        except OSError as error:
            reason = "it contains no certificate in PEM format" if isinstance(error, ssl.SSLError) else error.strerror
            raise MailfilterError(f"imap_ca_file {settings.imap_ca_file}: {reason}") from None
        self._ca_file = settings.imap_ca_file
        self._secret, self._token_command = load_credentials(url, settings, allow_shared=allow_shared_credentials)

    @contextmanager
    def open_session(self) -> Iterator[None]:
        """Connect and log in for the duration of the block. Commands inside it still need `translate_errors`."""
        self.client = None
        try:
            with self.translate_errors():
                self.connect()
            yield
            with suppress(IMAPClientError, OSError):
                self.client.logout()
        finally:
            self._disconnect()

    def connect(self) -> None:
        self._disconnect()
        url, self.selected_folder = self.url, None
        if self._token_command:  # a token expires in about an hour, and a reconnection may happen days later
            self._secret = run_token_command(self._token_command)
        self.client = client = IMAPClient(
            url.host, url.port, ssl=url.scheme == "imaps", ssl_context=self._tls_context, timeout=SOCKET_TIMEOUT
        )
        client.normalise_times = False  # keep time zones
        client.folder_encode = False  # one badly encoded name would fail the whole listing
        if url.scheme == "imap":
            if not client.has_capability("STARTTLS"):
                raise MailfilterError(f"{url}: the server offers no STARTTLS, so no password was sent; try imaps://")
            client.starttls(self._tls_context)
        self._log_in()
        if client.has_capability("ID"):  # 163.com requires ID before a folder is selected
            client.id_({"name": "mailfilter", "version": __version__})

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert ssl, socket and IMAPClient exceptions to MailfilterError or TemporaryError."""
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise MailfilterError(
                f"{self.url}: the server's certificate is not trusted ({error.verify_message.rstrip('.')}); "
                + self._get_certificate_hint(error.verify_code)
            ) from None
        except TimeoutError:
            raise TemporaryError(f"{self.url}: the server did not respond in time") from None
        except (OSError, IMAPClientAbortError) as error:
            if isinstance(error, ssl.SSLError) and getattr(error, "reason", "") == "WRONG_VERSION_NUMBER":
                raise MailfilterError(f"{self.url}: this port does not use TLS; for STARTTLS write imap://") from None
            message = f"{self.url}: the connection failed: {self.format_error(error)}"
            if isinstance(error, IMAPClientAbortError) and is_overload_reply(error):
                raise build_refusal_error(message, error) from None
            raise TemporaryError(message) from None
        except (IMAPClientError, ValueError) as error:
            is_login = isinstance(error, LoginError)
            message = f"{self.url}: {'the login failed: ' * is_login}{self.format_error(error)}"
            raise build_refusal_error(message, error, is_login=is_login) from None

    def format_error(self, error: Exception) -> str:
        """Return the text of `error` with the secret masked, because some servers echo the command that they reject."""
        text = str(getattr(error, "strerror", None) or error)
        character_patterns = (r"\\*" + re.escape(char) for char in self._secret if char != "\\")
        if self._secret.strip("\\"):
            text = re.sub("".join(character_patterns), "***", text)
        return re.sub(r"^b['\"](.*)['\"]$", r"\1", text)[:300]

    def _log_in(self) -> None:
        client, user = self.client, self.url.user
        if self._token_command:
            if client.has_capability("AUTH=XOAUTH2"):
                client.oauth2_login(user, self._secret)
            elif client.has_capability("AUTH=OAUTHBEARER"):
                client.oauthbearer_login(user, self._secret)
            else:
                raise MailfilterError(f"{self.url}: the server offers no OAuth; unset imap_token_command")
        # Every server supports LOGIN, but imaplib sends it only in ASCII and does not quote the user name.
        elif re.fullmatch(r"[\w@.+=-]+", user, re.ASCII) and re.fullmatch("[ -~]+", self._secret):
            client.login(user, self._secret)
        else:
            client.plain_login(user, self._secret)

    def _get_certificate_hint(self, code: int) -> str:
        if code in _HOST_MISMATCH_CODES:
            return "use the host name that the certificate was issued for"
        if code in _VALIDITY_PERIOD_CODES:
            return "check this host's clock, or have the certificate renewed"
        if code in _STRICT_CHECK_CODES:
            return (
                "Python 3.13 and later reject certificates that lack the extensions of RFC 5280. Reissue the CA "
                "certificate, with the same key and subject, using "
                "`openssl req -x509 -addext keyUsage=critical,keyCertSign`, and the server certificate with "
                "authorityKeyIdentifier"
            )
        if self._ca_file:
            return f"the CA that signed it is not in {self._ca_file}"
        return "for a private CA, set imap_ca_file"

    def _disconnect(self) -> None:
        if self.client:
            with suppress(OSError):
                self.client.shutdown()
