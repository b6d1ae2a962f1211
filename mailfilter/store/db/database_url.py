"""Validates a PostgreSQL URL and redacts its password. Never raises.

With an unescaped `@` or `/` in a password, libpq parses part of the password as the host or the database name, and
quotes that part in its errors. An ambiguous URL is therefore neither displayed nor used.
"""

import re

_HOST_PATTERN = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d{0,5})?"
_URL_PATTERN = (
    r"(?P<scheme>postgres(?:ql)?://)"
    r"(?:(?P<user>[^:/@?=]*)(?P<password>:[^/@?]*(?:\?[^/@=]*)?)?@)?"
    rf"(?P<location>{_HOST_PATTERN}(?:,{_HOST_PATTERN})*(?:/[^/@?=:]*)?)"
    r"(?:\?(?P<query>.*))?"
)
_SAFE_PARAMETERS_PATTERN = r"(?:(?:host|port|dbname|user|sslmode|sslrootcert|target_session_attrs)=[\w./,-]*(?:&|$))*"


def is_unambiguous(url: str) -> bool:
    parts = re.fullmatch(_URL_PATTERN, url)
    # A percent-encoded `:` or `=` in a name means that the URL's delimiters were encoded along with the password.
    if not parts or re.search("(?i)%3[ad]", f"{parts['user']}{parts['location']}"):
        return False
    query = parts["query"] or ""
    if "@" not in query:
        return True
    # An `@` in the query may be the end of a password. libpq parses it that way unless a `/` precedes it.
    return "/" in parts["location"] and re.match(r"(?:host|port|dbname|user|password|ssl\w+)=", query) is not None


def redact_url(url: str) -> str:
    parts = re.fullmatch(_URL_PATTERN, url)
    if not parts or not is_unambiguous(url):
        return "postgresql://***" if url else ""
    user_info = "" if parts["user"] is None else parts["user"] + (":***@" if parts["password"] else "@")
    query = parts["query"] or ""
    # Everything from the first unknown key onward is redacted, since a password there may contain an unescaped `&`.
    safe_query = re.sub(f"^({_SAFE_PARAMETERS_PATTERN}).*", r"\1", query)
    redacted_query = query and "?" + safe_query + ("" if safe_query == query else "***")
    return parts["scheme"] + user_info + parts["location"] + redacted_query
