"""Splits and normalizes mail addresses and their domains. Pure, and never raises.

User names and hashes are stored in these forms, so the result for an input must never change. Lower layers cannot
import this module: `config.values` validates list entries, and `store.search.fold_search_address` is `fold_address`
for bytes.
"""

MAX_HOST_LENGTH = 253


def fold_address(address: str) -> str:
    """Return `address` in lower case, without surrounding white space and one pair of angle brackets."""
    return _strip_brackets(address).lower()


def fold_header_address(address: str) -> str:
    """Return `address`, parsed from a header field, stripped and in lower case. Brackets are part of the address."""
    return address.strip().lower()


def normalize_address(address: str | bytes) -> str:
    """Apply `fold_address`, remove quotes, NULs, a source route and a `+extension`, and normalize the domain.

    A login, which has no `@`, keeps its `+extension`.
    """
    encoded = address if isinstance(address, bytes) else address.encode(errors="replace")
    text = _strip_brackets(encoded.decode(errors="replace")).replace('"', "").replace("\0", "").lower()
    if ":" in text:
        text = strip_source_route(text.encode()).decode()
    if "@" not in text:
        return text
    local_part, domain = split_address(text)
    return f"{strip_extension(local_part) or local_part}@{normalize_domain(domain)}"


def encode_envelope_address(address: str) -> bytes:
    """Return `address` as an Envelope holds it: as bytes, without angle brackets, in its original case."""
    return address.strip("<>").encode(errors="surrogateescape")


def strip_source_route(address: bytes) -> bytes:
    """Convert `@a.example,@b.example:user@c.example` to `user@c.example` (RFC 5321, 4.1.1.3)."""
    return address.partition(b":")[2] if address.startswith(b"@") else address


def decode_envelope_address(address: bytes) -> str:
    """Decode `address` to lower-case text without a source route or quotes."""
    return strip_source_route(address).decode(errors="replace").lower().replace('"', "")


def split_address(address: str) -> tuple[str, str]:
    """Return the local part and the domain, split at the last `@`. Without an `@`, the domain is ""."""
    local_part, separator, domain = address.rpartition("@")
    return (local_part, domain) if separator else (address, "")


def get_domain(address: str) -> str:
    """Return the domain of `address` as it is written, or ""."""
    return split_address(address)[1]


def strip_extension(local_part: str) -> str:
    return local_part.partition("+")[0]


def normalize_domain(domain: str) -> str:
    """Return `domain` in lower case, without a trailing dot, and with its `xn--` labels decoded."""
    return decode_idna(domain.lower().removesuffix("."))


def decode_idna(host: str) -> str:
    """Return `host` with its `xn--` labels decoded, or unchanged if it is too long or a label is invalid."""
    if "xn--" not in host or len(host) > MAX_HOST_LENGTH:
        return host
    try:
        decoded = ".".join(
            label[4:].encode().decode("punycode") if label.startswith("xn--") else label for label in host.split(".")
        )
        return decoded.encode().decode()  # Punycode can yield lone surrogates, which no later step could encode
    except UnicodeError:
        return host


def _strip_brackets(address: str) -> str:
    return address.strip().removeprefix("<").removesuffix(">")
