"""Finds people's names in a display name, whatever their spacing, word order and titles. Never raises."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from mailfilter.classifier.signals.name_tokens import (
    ORGANIZATION_SUFFIXES,
    QUALIFIERS,
    TITLES,
    Gap,
    NameToken,
    tokenize_name,
)

# Written as one word, a shorter name is often another one: Li Na and Lina.
_MIN_JOINED_LENGTH = 6
# Two Han characters occur by chance inside other names.
_MIN_EMBEDDED_LENGTH = 3
_COMPOUND_SURNAMES = frozenset("欧阳 司马 上官 诸葛 东方 皇甫 尉迟 公孙 慕容 司徒 夏侯 令狐 端木 南宫".split())
_PARENTHETICAL_PATTERN = re.compile(r'[(（\[【“][^()（）\[\]【】“”]*+[)）\]】”]|(?<=\w )\\?"\w++\\?"')
# An organization, or a one-character title after a full name.
_HAN_AFFIX_PATTERN = re.compile(rf"\S*(?:{'|'.join(ORGANIZATION_SUFFIXES)})|(?<=\S\S) ?(?:副?[总董工]|副)(?!\S)")
_UMLAUTS_TABLE = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "Ä": "Ae", "Ö": "Oe", "Ü": "Ue"})


class NameMatches(NamedTuple):
    """The protected names that a display name shows in `full`, or only in `part`.

    A part is a surname or given name with a title, or the name within a longer one.
    """

    full: frozenset[str]
    part: frozenset[str]


class _Spelling(NamedTuple):
    """One form of the protected `name`. If `requires_space`, it does not match as a single word."""

    name: str
    is_full: bool
    requires_space: bool = False


class NameMatcher:
    """`site_words` are lower-case words, such as the company's name, that may accompany one of `names`."""

    def __init__(self, names: Iterable[str], site_words: Collection[str]) -> None:
        self._qualifiers = TITLES.union(QUALIFIERS, site_words)
        self._spellings_by_key: dict[str, set[_Spelling]] = {}
        for name in names:
            for key, spelling in _iter_spellings(name):
                self._spellings_by_key.setdefault(key, set()).add(spelling)
        self._prefixes = {key[: index + 1] for key in self._spellings_by_key for index in range(len(key))}

    def find_names(self, display_name: str) -> NameMatches:
        full, part = set(), set()
        for text in {display_name, _PARENTHETICAL_PATTERN.sub("|", display_name)}:
            tokens = tokenize_name(text)
            for start, end, spelling in self._iter_spans(tokens):
                span = tokens[start:end]
                if spelling.requires_space and not any(token.gap for token in span[1:]):
                    continue
                is_delimited = self._is_name_start(tokens, start) and self._is_name_end(tokens, end)
                if not spelling.is_full:
                    neighbors = tokens[max(start - 1, 0) : start] + tokens[end : end + 1]
                    if is_delimited and any(token.text in TITLES for token in neighbors):
                        part.add(spelling.name)
                elif is_delimited:
                    full.add(spelling.name)
                elif sum(len(token.text) for token in span) >= _MIN_EMBEDDED_LENGTH:
                    part.add(spelling.name)
        return NameMatches(frozenset(full), frozenset(part))

    def _iter_spans(self, tokens: Sequence[NameToken]) -> Iterator[tuple[int, int, _Spelling]]:
        """Yield the start and end index of each spelling in `tokens`. Initials and titles may interrupt it."""
        starts_by_prefix: dict[str, int] = {}
        for index, token in enumerate(tokens):
            extended = {
                prefix + token.key: start
                for prefix, start in [("", index), *starts_by_prefix.items()]
                if prefix + token.key in self._prefixes
            }
            for key, start in extended.items():
                for spelling in self._spellings_by_key.get(key, ()):
                    yield start, index + 1, spelling
            is_skippable = token.is_initial or (token.text in TITLES and not token.is_han)
            starts_by_prefix = starts_by_prefix | extended if is_skippable else extended

    def _is_name_start(self, tokens: Sequence[NameToken], index: int) -> bool:
        """Return whether the text before `index` is no part of the same name, as Wong is in "Wong, Ann Lee"."""
        token = tokens[index]
        if token.gap is Gap.DELIMITER:
            return True
        previous = tokens[index - 1]
        if token.is_han and token.gap and _is_in_han_word(tokens, index - 1):
            return True
        # 董 is a title after a name, and a surname before one.
        return previous.text in ORGANIZATION_SUFFIXES or (self._is_qualifier(previous) and previous.text != "董")

    def _is_name_end(self, tokens: Sequence[NameToken], index: int) -> bool:
        """Return whether the text from `index` is no part of the same name."""
        if index == len(tokens) or (token := tokens[index]).gap >= Gap.COMMA or self._is_qualifier(token):
            return True
        if token.is_initial:
            return index + 1 == len(tokens) or tokens[index + 1].gap >= Gap.COMMA
        return bool(token.is_han and token.gap and _is_in_han_word(tokens, index))

    def _is_qualifier(self, token: NameToken) -> bool:
        return token.text in self._qualifiers or token.text.isdigit()


def _is_in_han_word(tokens: Sequence[NameToken], index: int) -> bool:
    """Return whether the token at `index` is in a word of several characters, and not in a spaced-out name."""
    return len(tokens[index].text) > 1 or any(token.gap is Gap.NONE for token in tokens[index : index + 2])


def _iter_spellings(name: str) -> Iterator[tuple[str, _Spelling]]:
    """Yield the key of each spelling of `name`, which may have titles, a note in brackets, and both scripts."""
    tokenize = cache(tokenize_name)  # for most names, all the variants below are the same text
    tokens = tokenize(name)
    yield "".join(token.key for token in tokens), _Spelling(name, True, _is_short(tokens))
    for text in {name, name.translate(_UMLAUTS_TABLE)}:
        # Bracketed text is used only if the rest has no name in that script.
        segments = _split_segments(tokenize(_PARENTHETICAL_PATTERN.sub(" ", text))) + _split_segments(tokenize(text))
        han_name = next(filter(None, map(_extract_han_name, segments)), "")
        if len(han_name) > 1:
            yield from _iter_han_spellings(name, han_name)
        words = next(filter(None, map(_extract_words, segments)), [])
        if len(han_name) == 1:  # a surname, as in "David 张"
            words += tokenize_name(han_name)
        if len(words) > 1:
            keys = [word.key for word in words]
            # Only rotations: Zhang Wei Ming is also Wei Ming Zhang, but Zhang Ming Wei is another person.
            for index in range(len(keys)):
                yield "".join(keys[index:] + keys[:index]), _Spelling(name, True, _is_short(words))
            yield from ((key, _Spelling(name, False)) for key in (keys[0], keys[-1]))


def _iter_han_spellings(name: str, characters: str) -> Iterator[tuple[str, _Spelling]]:
    surname_length = 2 if len(characters) > 2 and characters[:2] in _COMPOUND_SURNAMES else 1
    surname, given_name = characters[:surname_length], characters[surname_length:]
    yield characters, _Spelling(name, True)
    # Reversed, two characters are often another name: 杨柳 and 柳杨.
    yield given_name + surname, _Spelling(name, True, requires_space=len(characters) == 2)
    yield from ((key, _Spelling(name, False)) for key in (surname, given_name))


def _split_segments(tokens: Iterable[NameToken]) -> list[list[NameToken]]:
    """Split `tokens` at each DELIMITER."""
    segments: list[list[NameToken]] = []
    for token in tokens:
        if token.gap is Gap.DELIMITER:
            segments.append([])
        segments[-1].append(token)
    return segments


def _extract_words(segment: Sequence[NameToken]) -> list[NameToken]:
    """Return the two words of "Dr. Ann B. Lee, Sales", and none for "Mr. Lee", which is not a full name."""
    words = [token for token in segment if not (token.is_han or token.text in TITLES or token.is_initial)]
    if len(words) > 2 and words[-1].gap is Gap.COMMA and words[-1].text in QUALIFIERS:
        words.pop()
    return words if len(words) > 1 or len(words) == len(segment) else []


def _extract_han_name(segment: Sequence[NameToken]) -> str:
    """Return the name without a title or an organization, with the surname first, or ""."""
    text = "".join(
        " " * bool(token.gap) + (" " if len(token.text) > 1 and token.text in TITLES else token.text)
        for token in segment
        if token.is_han
    )
    words = _HAN_AFFIX_PATTERN.sub("", text).split()
    if list(map(len, words)) == [2, 1] and words[0] not in _COMPOUND_SURNAMES:
        words.reverse()
    return words[0] if words and len(words[0]) > 1 and words[0] not in _COMPOUND_SURNAMES else "".join(words)


def _is_short(tokens: Sequence[NameToken]) -> bool:
    is_alphabetic = not any(token.is_han for token in tokens)
    return is_alphabetic and len(tokens) > 1 and sum(len(token.text) for token in tokens) < _MIN_JOINED_LENGTH
