"""The value types of settings. Each parses both TOML values and the strings of flags and environment variables."""

import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from mailfilter.config.input_method import normalize_typed_address


class ValueType(NamedTuple):
    """A setting's type. `description` states the allowed values, and `parse` raises ValueError for any other."""

    metavar: str
    description: str
    parse: Callable[[object], Any]


class Address(NamedTuple):
    """A TCP endpoint, or a Unix socket or Maildir at `path`. `scheme` is the protocol of a next hop."""

    host: str = ""
    port: int = 0
    path: str = ""
    scheme: str = "smtp"

    def __str__(self) -> str:
        if self.scheme == "maildir":
            return f"maildir:{self.path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        endpoint = f"unix:{self.path}" if self.path else f"{host}:{self.port}"
        return f"lmtp:{endpoint}" if self.scheme == "lmtp" else endpoint


def _require_text(value: object) -> str:
    if not isinstance(value, str) or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", value):
        raise ValueError
    return value


def _require_match(pattern: str, value: object) -> re.Match[str]:
    match = re.fullmatch(pattern, _require_text(value).strip())
    if not match:
        raise ValueError
    return match


def _require_address_match(pattern: str, value: object) -> re.Match[str]:
    return _require_match(pattern, normalize_typed_address(_require_text(value)))


def _parse_number(value: object) -> float:
    number = float(str(value))
    if not math.isfinite(number):
        raise ValueError
    return number


def _parse_boolean(value: object) -> bool:
    spellings = ("false", "no", "off", "0", "true", "yes", "on", "1")
    return spellings.index(str(value).strip().lower()) >= len(spellings) // 2


def _parse_size(value: object) -> int:
    amount, unit = _require_match(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", str(value).upper()).groups()
    size = int(float(amount) * (1 << 10 * " KMGT".index(unit or " ")))
    if size < 1:
        raise ValueError
    return size


def _parse_path(value: object) -> Path:
    try:
        return Path(_require_match(".+", value)[0]).expanduser()
    except RuntimeError as error:
        raise ValueError from error


def _parse_address(value: object) -> Address:
    if (text := _require_text(value).strip()).startswith("unix:"):
        return Address(path=str(_parse_path(text.removeprefix("unix:"))))
    ipv6_host, host, port = _require_address_match(r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", text).groups()
    if not 0 < int(port) < 65536 or host in ("lmtp", "unix"):
        raise ValueError
    return Address(ipv6_host or host, int(port))


def _parse_next_hop(value: object) -> Address:
    scheme, _, target = _require_text(value).strip().partition(":")
    if scheme == "maildir":
        return Address(path=str(_parse_path(target)), scheme=scheme)
    return _parse_address(target)._replace(scheme=scheme) if scheme == "lmtp" else _parse_address(value)


def _parse_network(value: object) -> object:
    from ipaddress import ip_network

    return ip_network(_require_address_match(".+", value)[0], strict=False)


def _parse_list_entry(value: object) -> str:
    """Normalize an allowlist or blocklist entry to `user@example.org`, `@example.org` or `@*.example.org`."""
    # A list may have 100,000 entries, nearly all in this form.
    if isinstance(value, str) and re.fullmatch(r"(?:[a-z0-9._+-]++@)?(?:[a-z0-9-]++\.)++[a-z]++", value):
        return value if "@" in value else f"@{value}"
    entry = _require_address_match(".+", value)[0].removeprefix("<").removesuffix(">").lower()
    local_part, subdomain_prefix, domain = _require_match(
        r"(?:(?:\*|([^\s@*<>,]+))?@)?(\*?\.)?([\w-]+(?:\.[\w-]+)*)\.?", entry
    ).groups()
    # A bare word is a person's name, and neither that nor an IP address can match a mail domain.
    is_bare_word = "." not in domain and not subdomain_prefix and "@" not in entry and domain != "localhost"
    if (local_part and subdomain_prefix) or is_bare_word or domain.replace(".", "").isdigit():
        raise ValueError
    return f"{local_part or ''}@{'*.' if subdomain_prefix else ''}{domain}"


def _parse_domain(value: object) -> str:
    return _require_address_match(r"@?([\w-]+(?:\.[\w-]+)*)\.?", value)[1].lower()


def _parse_resolver(value: object) -> str:
    """Normalize to `system`, `HOST:PORT` or "". An IP address without a port gets port 53."""
    from ipaddress import ip_address

    text = _require_text(value).strip().lower()
    if text in ("", "system"):
        return text
    try:
        return str(Address(str(ip_address(text.strip("[]"))), 53))
    except ValueError:
        if (address := _parse_address(text)).path:
            raise
        return str(address)


def _parse_web_url(value: object) -> str:
    return _require_address_match(r"(?i)(https?://[\w.:\[\]-]+(/[\w.~/-]*)?)?", value)[0].rstrip("/")


def describe_unknown_name(kind: str, name: str, known_names: Collection[str]) -> str:
    """Return an error message that suggests the closest of `known_names`, or else lists them."""
    from difflib import get_close_matches

    close_matches = get_close_matches(name.lower(), known_names, n=1)
    hint = f"did you mean {close_matches[0]}?" if close_matches else f"the {kind}s are {', '.join(known_names)}"
    return f"unknown {kind} {name!r}; {hint}"


def make_choice_type(*options: str) -> ValueType:
    return ValueType(
        "|".join(options),
        "one of " + ", ".join(options),
        lambda value: _require_address_match("|".join(options), _require_text(value).lower())[0],
    )


def make_integer_type(minimum: int, maximum: int) -> ValueType:
    def parse_value(value: object) -> int:
        number = int(str(value))
        if not minimum <= number <= maximum:
            raise ValueError
        return number

    return ValueType("N", f"an integer from {minimum} to {maximum}", parse_value)


def make_float_type(minimum: float, maximum: float) -> ValueType:
    def parse_value(value: object) -> float:
        if not minimum <= _parse_number(value) <= maximum:
            raise ValueError
        return _parse_number(value)

    return ValueType("NUMBER", f"a number from {minimum:g} to {maximum:g}", parse_value)


def make_pattern_type(metavar: str, description: str, pattern: str) -> ValueType:
    return ValueType(metavar, description, lambda value: _require_match(pattern, value)[0])


def make_list_type(item_type: ValueType) -> ValueType:
    def parse_value(value: object) -> tuple[Any, ...]:
        items = value if isinstance(value, list) else re.sub("[,，、]", " ", _require_text(value)).split()
        return tuple(map(item_type.parse, items))

    return ValueType(f"{item_type.metavar},...", f"a list, each item {item_type.description}", parse_value)


BOOLEAN = ValueType("true|false", "true or false", _parse_boolean)
SCORE = make_float_type(0.1, 1000)
ACTION = make_choice_type("tag", "quarantine", "redirect", "reject")
SIZE = ValueType("SIZE", "a size such as 64MB or 10GB", _parse_size)
PATH = ValueType("PATH", "a path", _parse_path)
ADDRESS = ValueType("ADDR", "HOST:PORT or unix:PATH", _parse_address)
NEXT_HOP = ValueType("ADDR", "HOST:PORT, unix:PATH, lmtp:ADDR or maildir:PATH", _parse_next_hop)
NETWORK = ValueType("NETWORK", "an IP address or a network such as 192.0.2.0/24", _parse_network)
SOCKET = ValueType(
    "PATH", "a Unix socket's path", lambda value: _parse_path(_require_text(value).strip().removeprefix("unix:"))
)
GROUP = ValueType("GROUP", "a Unix group's name or number", lambda value: _require_match(r"[\w.@$ -]*", str(value))[0])
HOST_NAME = ValueType(
    "NAME", "a name such as mx.example.org", lambda value: _require_address_match(r"[\w.-]*", value)[0]
)
EMAIL_ADDRESS = ValueType(
    "ADDRESS",
    "a mail address such as junk@example.org",
    lambda value: _require_address_match(r"(?a)([\w.+=#$%&'*/?^~-]+@[\w.-]+)?", value)[0],
)
LIST_ENTRY = ValueType("ADDRESS", "user@example.org, example.org or *.example.org", _parse_list_entry)
DOMAIN = ValueType("DOMAIN", "a domain such as example.org", _parse_domain)
DNS_RESOLVER = ValueType("ADDR", "HOST:PORT or system", _parse_resolver)
WEB_URL = ValueType("URL", "a URL such as https://spam.example.org", _parse_web_url)
