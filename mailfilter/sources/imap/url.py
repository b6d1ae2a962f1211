"""Parses an IMAP URL. No error echoes the input, which may contain a password."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from mailfilter.errors import MailfilterError

PASSWORD_VARIABLE = "MAILFILTER_IMAP_PASSWORD"
PASSWORD_HINT = f"set {PASSWORD_VARIABLE}, imap_password_file or imap_token_command, or run in a terminal for a prompt"
UID_SEPARATOR = "/;UID="  # RFC 5092
_DEFAULT_PORTS = {"imaps": 993, "imap": 143}
_URL_PATTERN = re.compile(r"(imaps?)://([^/]+)@(?:\[([\da-f:.]+)\]|([\w.-]+))(?::(\d{1,5}))?(?:/(.*))?", re.I)


class ImapUrl(NamedTuple):
    """`folder` has "/" between its levels, and is "" for the whole account. `uid` identifies one message, or is 0."""

    scheme: str
    user: str
    host: str
    port: int
    folder: str
    uid: int = 0

    @property
    def server(self) -> str:
        """The host, and the port unless it is the scheme's default."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    def __str__(self) -> str:
        folder = self.folder.replace("%", "%25").replace("@", "%40").replace("/;", "/%3B")
        folder_url = f"{self.scheme}://{self.user.replace('@', '%40')}@{self.server}/{folder}".removesuffix("/")
        return f"{folder_url}{UID_SEPARATOR}{self.uid}" if self.uid else folder_url


def parse_imap_url(text: str) -> ImapUrl:
    if ":" in text.partition("//")[2].rpartition("@")[0]:
        raise MailfilterError(
            f"an IMAP URL must not contain a password, which other users can see on a command line: {PASSWORD_HINT} "
            "(and write an @ in a folder's name as %40)"
        )
    match = _URL_PATTERN.fullmatch(text.strip())
    if not match or int(match[5] or 0) > 65535:
        raise MailfilterError("a PATH is neither a file nor a URL of the form imaps://USER@HOST[:PORT]/FOLDER")
    scheme, user, address, host, port, folder = match.groups("")
    uid = 0
    if uid_match := re.fullmatch(r"(?i)(.*/)?;UID=([^/]*)", folder):
        folder, uid = uid_match[1] or "", int(uid_match[2]) if re.fullmatch("[0-9]{1,10}", uid_match[2]) else 0
        if not 0 < uid < 1 << 32:
            raise MailfilterError("in an IMAP URL, ;UID= takes the number of one message, as `classify` prints it")
    folder = re.sub(r"(?i)^inbox(?=[/.]|$)", "INBOX", unquote(folder).strip("/"))
    scheme = scheme.lower()
    return ImapUrl(scheme, unquote(user), (address or host).lower(), int(port or _DEFAULT_PORTS[scheme]), folder, uid)
