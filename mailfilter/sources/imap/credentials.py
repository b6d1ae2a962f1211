"""Obtains an IMAP account's password or OAuth token. No error message contains either.

An account's own file in the home takes precedence over the shared settings, which name no server.
Raises MailfilterError.
"""

import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mailfilter.config.loading import read_text_file
from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.sources.imap.url import PASSWORD_HINT, PASSWORD_VARIABLE, ImapUrl

TOKEN_COMMAND_TIMEOUT = 120


class Credentials(NamedTuple):
    """Exactly one field is set."""

    password: str = ""
    token_command: str = ""


def load_credentials(url: ImapUrl, settings: Settings, *, allow_shared: bool) -> Credentials:
    """`allow_shared` is false in a command that logs in to several servers, so that none is sent another's secret."""
    password_file, command_file = (_get_account_file(url, settings, suffix) for suffix in ("password", "token-command"))
    if os.path.lexists(command_file):
        return Credentials(token_command=_read_first_line(command_file, "a command that prints the OAuth token"))
    if os.path.lexists(password_file):
        return Credentials(_read_first_line(password_file, "the IMAP password"))
    if allow_shared:
        if settings.imap_token_command:
            return Credentials(token_command=settings.imap_token_command)
        if password := os.environ.get(PASSWORD_VARIABLE, "").strip("\r\n"):
            return Credentials(password)
        if settings.imap_password_file:
            return Credentials(_read_first_line(settings.imap_password_file, "the IMAP password"))
    account = str(url._replace(folder="", uid=0))
    if password := _read_password_from_terminal(account):
        return Credentials(password)
    if allow_shared:
        raise MailfilterError(f"{account}: no password; {PASSWORD_HINT}")
    raise MailfilterError(
        f"{account}: no password; with several servers, each account needs its own, in {password_file}, "
        f"or an OAuth command in {command_file.name}"
    )


def _get_account_file(url: ImapUrl, settings: Settings, suffix: str) -> Path:
    name = f"{url.user}@{url.server}".replace("/", "%2F").replace("\0", "%00").lower()
    return settings.home / "imap" / f"{name}.{suffix}"


def _read_first_line(file: Path, description: str) -> str:
    if line := read_text_file(file).strip().partition("\n")[0].strip():
        return line
    raise MailfilterError(f"{file} is empty; its first line must be {description}")


@cache
def _read_password_from_terminal(account: str) -> str:
    from getpass import getpass

    try:
        return getpass(f"Password for {account}: ") if sys.stdin and sys.stdin.isatty() else ""
    except EOFError:
        return ""


def run_token_command(command: str) -> str:
    """Return the first output line of `command`. It may need the network, so its failure raises TemporaryError."""
    import subprocess

    try:
        process = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=TOKEN_COMMAND_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise TemporaryError(f"imap_token_command did not finish in {TOKEN_COMMAND_TIMEOUT} s") from None
    if process.returncode:
        # The shell exits with 126 or 127 if it cannot execute or find the command.
        error_class = MailfilterError if process.returncode in (126, 127) else TemporaryError
        raise error_class(f"imap_token_command failed with status {process.returncode}")
    token = process.stdout.strip().partition(b"\n")[0].strip()
    if not re.fullmatch(rb"[!-~]+", token):
        raise MailfilterError("imap_token_command must print the access token alone on its first line")
    return token.decode()
