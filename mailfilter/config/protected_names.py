"""The value type of `protected_names`, which normalizes each entry to `Name <address>`. Raises ValueError."""

import re

from mailfilter.config.input_method import normalize_typed_address
from mailfilter.config.values import ValueType

MAX_NAME_LENGTH = 200

# Without angle brackets an address must be ASCII, since a Chinese name may precede it without a space.
_ADDRESS_PATTERN = (
    r"[<《〈]\s*(?:mailto:)?([^\s<>@,;:]+@[\w-]+(?:\.[\w-]+)*)\.?\s*[>》〉]"
    r"|[<(\[]?(?:mailto:)?(?a:([\w.+=#&'-]+@[\w-]+(?:\.[\w-]+)+))[>)\]]?"
)
_SEPARATORS = " ,;:、\"'“”‘’"


def _parse_entries(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    return tuple(dict.fromkeys(entry for item in items for entry in _parse_item(item)))


def _parse_item(item: object) -> list[str]:
    """Parse names and addresses. An address belongs to the nearest name before it, or a lone one to the name after."""
    if not isinstance(item, str) or not (text := " ".join(normalize_typed_address(item).split())).isprintable():
        raise ValueError
    parts = re.split(_ADDRESS_PATTERN, text)
    *names, trailing_text = (part.strip(_SEPARATORS) for part in parts[::3])
    if names == [""]:
        names, trailing_text = [trailing_text.strip("()")], ""
    if any(map(str.isalnum, trailing_text)):
        raise ValueError
    entries, name = [], ""
    for preceding_text, bracketed_address, bare_address in zip(names, parts[1::3], parts[2::3], strict=True):
        name = preceding_text if any(map(str.isalpha, preceding_text)) else name
        if not 1 < len(name) <= MAX_NAME_LENGTH or re.search("[<>@]", name):
            raise ValueError
        entries.append(f"{name} <{(bracketed_address or bare_address).lower()}>")
    return entries


PROTECTED_NAMES = ValueType(
    "NAME<ADDRESS>,...", 'a list, each item a name and its address, as in "Ann Lee <ann@example.org>"', _parse_entries
)
