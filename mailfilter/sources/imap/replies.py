"""Interprets the text of an IMAP server's NO, BAD and BYE replies. Never raises.

Many providers send no response code (RFC 5530), so their wording is matched too. A reply that is not recognized is
temporary: a needless retry costs less than skipped mail or a stopped service.
"""

import re

from mailfilter.errors import CredentialsError, MailfilterError, ServerRefusalError

# The server refuses the account as a whole for now, whichever folder or message the command named.
_RATE_LIMIT_PATTERN = re.compile(
    r"\[(?:LIMIT|OVERQUOTA)]|throttled|not connected|too many|(?:bandwidth|rate|frequency) limit", re.I
)
# Servers also give these replies, permanently, for a single message that they cannot load.
_OUTAGE_PATTERN = re.compile(r"\[INUSE]|unavailable|is busy|try again|temporar", re.I)
_CREDENTIALS_PATTERN = re.compile(
    r"\[(?:AUTHENTICATIONFAILED|AUTHORIZATIONFAILED|EXPIRED|WEBALERT)\b|(?:login|authenticat\w+) fail|password"
    r"|credentials",
    re.I,
)
_PERMANENT_PATTERN = re.compile(r"\[(?:NOPERM|NONEXISTENT|CANNOT|CLIENTBUG|PRIVACYREQUIRED|CONTACTADMIN)]")
_MESSAGE_FAULT_PATTERN = re.compile(r"\[(?:EXPUNGEISSUED|CORRUPTION|PARSE)]|could not be converted|no longer exist")
_SUGGESTED_DELAY_PATTERN = re.compile(r"Suggested Backoff Time: (\d{1,8}) milliseconds", re.I)


def is_rate_limit_reply(error: Exception) -> bool:
    return bool(_RATE_LIMIT_PATTERN.search(str(error)))


def is_overload_reply(error: Exception) -> bool:
    """Return whether `error` reports a rate limit or an outage."""
    return is_rate_limit_reply(error) or bool(_OUTAGE_PATTERN.search(str(error)))


def is_message_fault_reply(error: Exception) -> bool:
    """Return whether `error` attributes a failed FETCH to the message itself."""
    return bool(_MESSAGE_FAULT_PATTERN.search(str(error)))


def build_refusal_error(message: str, reply: Exception, *, is_login: bool = False) -> MailfilterError:
    """Return the exception for the server's `reply`, with the text `message`."""
    if not is_overload_reply(reply):
        if is_login and _CREDENTIALS_PATTERN.search(str(reply)):
            return CredentialsError(message)
        if _PERMANENT_PATTERN.search(str(reply)):
            return MailfilterError(message)
    error = ServerRefusalError(message)
    if delay_match := _SUGGESTED_DELAY_PATTERN.search(str(reply)):
        error.suggested_delay = int(delay_match[1]) / 1000
    return error
