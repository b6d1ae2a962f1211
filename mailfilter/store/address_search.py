"""Interprets a sender or recipient as a user types it into a search. Never raises.

| Word | Matches |
|---|---|
| `li@example.org`, `Li <li@example.org>`, `<>` | That address |
| `li@`, `li@exam` | Addresses that start with it |
| `@example.org`, `@*.example.org` | That domain; its subdomains |
| `example.org`, `john.smith` | That domain and its subdomains, the start or end of a local part, or part of a name |
| Any other | Part of an address or a name |

Patterns apply to a column that has each address in angle brackets, followed by the display name.
"""

import re
import unicodedata
from typing import NamedTuple

from mailfilter.config.input_method import normalize_typed_address

_BRACKETED_ADDRESS_PATTERN = re.compile(r"<([^<>@]*@[^<>]*)>")
_WORD_PATTERN = re.compile(r'"[^"]*"@\S+|[^\s,;"()<>]+')


class WordPattern(NamedTuple):
    """`substring` must occur. With `address_forms`, it must be in the display name, or one of those must occur."""

    substring: str
    address_forms: tuple[str, ...] = ()

    def is_found_in(self, address: str) -> bool:
        column = f"<{fold_search_text(address)}>"
        return any(form in column for form in self.address_forms or [self.substring])


def fold_search_text(text: str) -> str:
    """Apply NFKC and case folding, and blank out angle brackets so that a display name cannot imitate an address."""
    return unicodedata.normalize("NFKC", text).casefold().replace("<", " ").replace(">", " ")


def parse_address_term(term: str) -> list[WordPattern]:
    """Return a pattern for each word of `term`, all of which must match. There is at least one."""
    text = normalize_typed_address(term).strip()
    if bracketed_match := _BRACKETED_ADDRESS_PATTERN.search(text):
        text = bracketed_match[1]
    if text in ("", "<>"):
        return [WordPattern("<>")]
    return [_parse_word(fold_search_text(word)) for word in _WORD_PATTERN.findall(text) or [text]]


def is_address_match(term: str, address: str) -> bool:
    return all(pattern.is_found_in(address) for pattern in parse_address_term(term))


def _parse_word(word: str) -> WordPattern:
    word = word.removeprefix("mailto:").rstrip(".") or word
    local_part, separator, domain = word.rpartition("@")
    if local_part in ("", "*") and domain.startswith("*."):
        return WordPattern(f"{domain[1:]}>")
    if separator:
        start = "@" if local_part in ("", "*") else f"<{local_part}@"
        return WordPattern(f"{start}{domain}>" if "." in domain else f"{start}{domain}")
    if word.startswith(".") or "." not in word:
        return WordPattern(word)
    return WordPattern(word, (f"@{word}>", f".{word}>", f"<{word}", f"{word}@"))
