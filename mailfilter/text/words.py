"""Finds word boundaries in folded text, and rejoins Chinese words split by filler. Never raises on parsed mail."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from mailfilter.text.folding import convert_to_simplified, detect_language

# The characters that both jieba and rjieba treat as Han. Rarer ones become single-character words.
_HAN_RANGE = "\u4e00-\u9fd5"
_WORD_BYTES = b"abcdefghijklmnopqrstuvwxyz0123456789$" + bytes(range(0x80, 0x100))
# Translating folded text with this table leaves its words space-separated.
WORD_SEPARATOR_TABLE = bytes(byte if byte in _WORD_BYTES else 0x20 for byte in bytes(range(0x100)).lower())

# Filler that may occur inside a Chinese word: symbols, and next to a single character also a dot, quote or bracket.
_FILLER_CHARACTERS = " *-_~/\\|+=#^&@`%$"
FILLER_AND_PUNCTUATION = _FILLER_CHARACTERS + ".'\"()[]{}<>"
_SENTENCE_PUNCTUATION = frozenset(",;:!?")
_MAX_GAP_LENGTH = 4
# This many single characters with the same gap count as obfuscation, for any gap. Lists (甲、乙、丙、丁) need more.
_MIN_SPACED_CHARACTER_COUNT, _MIN_SPACED_LIST_ITEM_COUNT = 4, 6
_MAX_JAPANESE_RUN_LENGTH = 8


class Lexicon(NamedTuple):
    segment: Callable[[str], list[str]]
    has_word: Callable[[str], bool]


def segment_cjk(folded: str, load_lexicon: Callable[[], Lexicon]) -> str:
    """Insert spaces into `folded` between Chinese words, and in Japanese wherever the script changes."""
    language = detect_language(folded)
    if not language:
        return folded
    pieces = _compile_han_run_pattern().split(folded)
    if language == "japanese":
        for index in range(1, len(pieces), 2):
            if len(run := pieces[index]) > 3 and (len(run) > _MAX_JAPANESE_RUN_LENGTH or _has_non_japanese_han(run)):
                pieces[index] = " ".join(load_lexicon().segment(convert_to_simplified(run)))
        return " ".join(re.split("([\u30a1-\u30ff][\u30a1-\u30ff]*)", " ".join(pieces)))
    if len(pieces) > 1:
        segment, has_word = load_lexicon()
        pieces = _join_split_words(pieces, has_word)
        pieces[1::2] = [" ".join(segment(run)) if len(run) > 1 else run for run in pieces[1::2]]
    return " ".join(pieces)


def split_words(segmented: bytes) -> list[str]:
    """Return the words in `segmented`, which may be truncated inside a UTF-8 character."""
    return segmented.translate(WORD_SEPARATOR_TABLE).decode(errors="replace").split()


def has_mixed_scripts(word: str) -> bool:
    """Return whether `word` has both Han and other characters, as 卡拉ok does."""
    return bool(_compile_han_run_pattern().search(word)) and not _compile_han_run_pattern().fullmatch(word)


def _has_non_japanese_han(run: str) -> bool:
    return b"?" in run.encode("euc_jp", "replace")


def _join_split_words(pieces: list[str], has_word: Callable[[str], bool]) -> list[str]:
    """Remove the gaps that may be inside a word, for jieba to segment. `pieces` alternates gaps and Han runs."""
    joined = pieces[:2]
    for index in range(2, len(pieces) - 1, 2):
        before, gap, after = pieces[index - 1 : index + 2]
        if gap in _SENTENCE_PUNCTUATION and len(before) > 1:  # by far the most common case
            is_inside_word = False
        elif len(before) == 1 or len(after) == 1:
            is_inside_word = _is_filler_gap(gap, FILLER_AND_PUNCTUATION) or _is_repeated_gap(pieces, index)
        else:
            is_inside_word = _is_filler_gap(gap, _FILLER_CHARACTERS) and not _is_between_words(pieces, index, has_word)
        if is_inside_word:
            joined[-1] += after
        else:
            joined += gap, after
    joined.append(pieces[-1])
    return joined


def _is_filler_gap(gap: str, filler_characters: str) -> bool:
    return not gap.strip(filler_characters) and (
        len(gap) <= _MAX_GAP_LENGTH or (len(gap) <= 3 * _MAX_GAP_LENGTH and "." not in gap)
    )


def _is_between_words(pieces: list[str], index: int, has_word: Callable[[str], bool]) -> bool:
    """Return whether a word starts after the gap at `index`, and not by chance, as 司长 does in 本公 司长 期优 惠."""
    if not has_word(pieces[index + 1][:2]):
        return False
    has_next_filler = index + 3 < len(pieces) and _is_filler_gap(pieces[index + 2], _FILLER_CHARACTERS)
    return not has_next_filler or has_word(pieces[index - 1][-2:]) or has_word(pieces[index + 3][:2])


def _is_repeated_gap(pieces: list[str], index: int) -> bool:
    """Return whether the gap at `index` is one of several equal gaps with single characters between them."""
    gap = pieces[index]
    if len(gap) > 2 or gap.isdigit():
        return False
    min_count = _MIN_SPACED_LIST_ITEM_COUNT if ";" in gap else _MIN_SPACED_CHARACTER_COUNT
    single_count = 0
    for step in (-1, 1):
        run_index = index + step
        while single_count < min_count and 0 < run_index < len(pieces) and len(pieces[run_index]) == 1:
            single_count += 1
            if pieces[run_index + step] != gap:
                break
            run_index += 2 * step
    return single_count >= min_count and len(pieces[index - 1]) == len(pieces[index + 1])


@cache
def _compile_han_run_pattern() -> re.Pattern[str]:
    """Compile the Han run pattern. `re` searches much faster if it starts with a character class, not a repeat."""
    return re.compile(f"([{_HAN_RANGE}][{_HAN_RANGE}]*)")
