"""Parses the trace fields that mail servers add (Received, Authentication-Results), and the From addresses.

A sender controls the whole header except the top: the mail server's Received field and the fields above it, which
`get_top_fields` returns. Comments and quoted strings contain sender-controlled text even there, so they are skipped.
Only the first MAX_TRACE_SIZE bytes are searched for trace fields. Never raises.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from mailfilter.message.headers.parsing import get_field_values

MAX_TRACE_SIZE = 65_536
MAX_VALUE_LENGTH = 8192
MAX_FROM_FIELD_COUNT = 10

type HeaderField = tuple[bytes, bytes]

_FIELD_PATTERN = re.compile(rb"^([!-9;-~]++)[ \t]*+:(.*(?:\n[ \t].*)*)", re.M)
_TOKEN_PATTERN = re.compile(r'\\.|[()"]|[^()"\\]+', re.S)
# Outside a domain literal, `:` and `;` delimit a group (RFC 5322, 3.4).
_ADDRESS_WORD_PATTERN = re.compile(r"(?:\[[^\s\[\]]*+\]|[^\s:;])++")
# Most From fields: one plain address in angle brackets, and no comment or escape.
_SIMPLE_MAILBOX_PATTERN = re.compile(rb'(?:"[^"\\]*+")?[^"(),<>\\]*+<([\w.@+=-]++)>')
# Postfix, Sendmail and Exim put the client's address in the comment after its name (RFC 5321, 4.4).
_CLIENT_PATTERN = re.compile(r"\s*from\s+[^\s(]+\s+\((?:[\w.@-]+\s+)?\[(?:IPv6:)?([\da-f:.]+)\]", re.I)
# For a client with no host name, Exim puts the address first. The others put the client's HELO name there.
_NAMELESS_CLIENT_PATTERN = re.compile(
    r"\s*from\s+\[(?:IPv6:)?([\da-f:.]+)\](?::\d+)?\s+(?:\((?:helo|port|ident)=|by\s)", re.I
)
_CLAUSES_PATTERN = re.compile(r"(?:from \S+ (?:\[\S+\] )?)?by \S+(?: via \S+)? with (\w+)", re.I)
_HOST_NAMES_PATTERN = re.compile(r"\s*from\s+([^\s(]+)\s+\((?:([\w.-]+)\s+\[|(?:[^()]*\s)?helo=([^\s)]+))?", re.I)
_SERVER_NAME_PATTERN = re.compile(r"from \S+ (?:\[\S+\] )?by (\S+)", re.I)
_POSTFIX_PICKUP_PATTERN = re.compile(r"\s*by\s+\S+\s+\([^()]*, from userid \d+\)")
_AUTHSERV_ID_PATTERN = re.compile(rb"[ \t\r\n]*+([\w.-]++)[ \t\r\n;(]")
_QUEUE_ID_PATTERN = re.compile(rb"\sid ([\w-]{1,64})")
# With `smtpd_sasl_authenticated_header`, Postfix writes this comment directly before the `by` clause.
_LOGIN_PATTERN = re.compile(rb"\s\(Authenticated sender: ([^()\r\n]{1,320})\)\s++by\s")
_AUTHENTICATED_PROTOCOL_PATTERN = re.compile(r"(?:E|UTF8)SMTPS?A")  # RFC 3848 and RFC 6531
_IDENTITY_PROPERTIES = {"dkim": ("header.d", "header.i"), "spf": ("smtp.mailfrom",), "dmarc": ("header.from",)}


class ReceivedField(NamedTuple):
    """One parsed Received field. `protocol` is in upper case, and is LOCAL for the `sendmail` command."""

    client: str
    protocol: str

    @property
    def authenticated(self) -> bool:
        return bool(_AUTHENTICATED_PROTOCOL_PATTERN.fullmatch(self.protocol))


class ReceivedNames(NamedTuple):
    """The host names in a Received field. `client` is the forward-confirmed reverse DNS name. Each may be ""."""

    helo: str
    client: str
    server: str


class MethodResult(NamedTuple):
    """One result in an Authentication-Results field (RFC 8601), in lower case. `domain` is the checked domain."""

    authserv_id: str
    method: str
    outcome: str
    domain: str


def iter_fields(raw: bytes) -> Iterator[HeaderField]:
    """Yield the (lower-case name, value) pairs of the header in order."""
    position = raw.find(b"\n") + 1 if raw.startswith(b"From ") else 0
    while (field := _FIELD_PATTERN.match(raw, position, MAX_TRACE_SIZE)) and field.end() < MAX_TRACE_SIZE:
        yield field[1].lower(), field[2]
        position = field.end() + 1


def get_top_fields(raw: bytes) -> list[HeaderField]:
    """Return the fields up to and including the mail server's Received field.

    That is the first Received field, not counting one that Dovecot added when the mail server delivered by LMTP.
    """
    fields: list[HeaderField] = []
    lmtp_field_end = 0
    for name, value in iter_fields(raw):
        fields.append((name, value))
        if name == b"received":
            if lmtp_field_end or b"LMTP" not in value or "LMTP" not in parse_received_field(value).protocol:
                return fields
            lmtp_field_end = len(fields)
    return fields[:lmtp_field_end] if lmtp_field_end else fields


def iter_received_fields(raw: bytes) -> Iterator[ReceivedField]:
    """Yield the parsed Received fields, most recent first."""
    return (parse_received_field(value) for name, value in iter_fields(raw) if name == b"received")


# Several steps parse the same field of each message.
@lru_cache(maxsize=64)
def parse_received_field(value: bytes) -> ReceivedField:
    text = value.decode("latin-1")
    if _POSTFIX_PICKUP_PATTERN.match(text):
        return ReceivedField("", "LOCAL")
    client = _CLIENT_PATTERN.match(text) or _NAMELESS_CLIENT_PATTERN.match(text)
    clauses = _CLAUSES_PATTERN.match(_strip_comments(value))
    return ReceivedField(client[1] if client else "", clauses[1].upper() if clauses else "")


def parse_received_names(value: bytes) -> ReceivedNames:
    text = value[:MAX_VALUE_LENGTH].decode("latin-1")
    names, server = _HOST_NAMES_PATTERN.match(text), _SERVER_NAME_PATTERN.match(_strip_comments(value))
    first_name, client, exim_helo = names.groups("") if names else ("", "", "")
    # Sendmail also records an unconfirmed name, with this comment.
    return ReceivedNames(
        exim_helo or first_name, "" if "may be forged" in text else client, server[1] if server else ""
    )


def get_server_received_value(raw: bytes) -> bytes | None:
    """Return the value of the mail server's Received field, or None if no server has added one."""
    name, value = (get_top_fields(raw) or [(b"", b"")])[-1]
    return value if name == b"received" else None


def parse_queue_id(raw: bytes) -> str:
    """Return the queue ID in the mail server's Received field, or "". It is used for logging."""
    match = _QUEUE_ID_PATTERN.search(get_server_received_value(raw) or b"")
    return match[1].decode() if match else ""


def parse_login(value: bytes) -> str:
    """Return the SASL user name in `value`, the value of a Received field, or ""."""
    match = _LOGIN_PATTERN.search(value)
    return match[1].decode(errors="replace") if match and parse_received_field(value).authenticated else ""


def parse_authentication_results(value: bytes) -> list[MethodResult]:
    """Return the method results in `value`, the value of one Authentication-Results field."""
    # Accept only a bare authserv-id: software that removes forged fields may miss one in quotes or after a comment.
    match = _AUTHSERV_ID_PATTERN.match(value)
    authserv_id = match[1].decode().lower() if match else ""
    clauses = re.sub(" ?= ?", "=", _strip_comments(value, keep_quoted_domain=True).lower()).split(";")
    results = []
    # The first clause is the authserv-id, which Microsoft 365 omits.
    for words in (clause.split() for clause in clauses if "=" in clause):
        method, _, outcome = words[0].partition("=")
        method = method.partition("/")[0]
        properties = dict(word.partition("=")[::2] for word in reversed(words[1:]))
        identity = next((properties[key] for key in _IDENTITY_PROPERTIES.get(method, ()) if key in properties), "")
        results.append(MethodResult(authserv_id, method, outcome, identity.rpartition("@")[2].removesuffix(".")))
    return results


def parse_from_addresses(raw: bytes) -> list[str]:
    """Return the addresses in the From fields. A field with no address yields "", because a client may display it."""
    return [
        address
        for value in get_field_values(raw, b"from")[:MAX_FROM_FIELD_COUNT]
        for address in parse_addresses(value) or [""]
    ]


def parse_addresses(value: bytes) -> list[str]:
    """Return the addresses in `value`, ignoring display names, which may look like addresses."""
    if len(value) <= MAX_VALUE_LENGTH and (simple := _SIMPLE_MAILBOX_PATTERN.fullmatch(value)):
        return [simple[1].decode()]
    addresses = []
    for mailbox in _strip_comments(value).split(","):
        addresses += re.findall(r"<([^<>]*+)>", mailbox) or [
            word for word in _ADDRESS_WORD_PATTERN.findall(mailbox) if "@" in word
        ]
    return [address.strip() for address in addresses]


def _strip_comments(value: bytes, *, keep_quoted_domain: bool = False) -> str:
    """Return `value` on one line, without comments, and with `_` for each quoted string that is not a simple name.

    With `keep_quoted_domain`, a quoted address becomes `_@domain`. Verifiers quote SRS and VERP addresses.
    """
    if len(value) > MAX_VALUE_LENGTH:
        return ""
    output_tokens: list[str] = []
    quoted_tokens: list[str] | None = None
    depth = 0
    for token in _TOKEN_PATTERN.findall(value.decode(errors="replace")):
        if quoted_tokens is not None and token == '"':
            text = "".join(quoted_tokens)
            domain = re.search(r"@[\w.-]++\Z", text) if keep_quoted_domain else None
            output_tokens.append(text if re.fullmatch(r"[\w.+-]*", text) else f"_{domain[0]}" if domain else "_")
            quoted_tokens = None
        elif quoted_tokens is not None:
            quoted_tokens.append(token)
        elif token == "(":
            depth += 1
        elif depth:
            depth -= token == ")"
            output_tokens.append(" ")
        elif token == '"':
            quoted_tokens = []
        else:
            output_tokens.append(token)
    return " ".join("".join(output_tokens).split())
