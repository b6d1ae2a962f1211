"""Finds and removes the prefixes that filters add to a Subject. Never raises."""

import re
from functools import lru_cache

from mailfilter.message.body.condensing import normalize_whitespace
from mailfilter.message.headers.parsing import MAX_FIELD_LENGTH, Header

MAX_SUBJECT_LENGTH = 1000

_RECORDED_PREFIX_PATTERN = re.compile(rb"prefix=([\w%.~-]{1,2000})")
# Common filter prefixes, such as [SPAM], ***SPAM*** and {Spam?}.
_SPAM_PREFIX_PATTERN = r"[\[{(*【]++ ?(?i:spam|junk|垃圾邮件)[?!]?[ :\d.()/]{0,12}[\]})*】]+"


def parse_recorded_prefix(header: Header) -> str:
    """Return the Subject prefix recorded in X-Mailfilter. A sender can forge it, so it must never hide scored text."""
    if not (match := _RECORDED_PREFIX_PATTERN.search(header.get(b"x-mailfilter"), 0, MAX_FIELD_LENGTH)):
        return ""
    from urllib.parse import unquote

    return unquote(match[1].decode())


def strip_subject_prefixes(subject: str, *prefixes: str) -> str:
    """Remove any leading sequence of `prefixes` and other filters' spam prefixes from `subject`."""
    match = _compile_prefix_pattern(*prefixes).match(subject)
    return subject[match.end() :] if match else subject


@lru_cache(maxsize=16)
def _compile_prefix_pattern(*prefixes: str) -> re.Pattern[str]:
    escaped_prefixes = [
        re.escape(prefix) for prefix in sorted(map(normalize_whitespace, prefixes), key=len, reverse=True) if prefix
    ]
    return re.compile(f"(?:(?:{'|'.join([*escaped_prefixes, _SPAM_PREFIX_PATTERN])}) ?)+")
