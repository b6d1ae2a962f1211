"""Detects words with obfuscated letters, before normalization and folding remove the evidence. Never raises.

Only patterns that ordinary writing lacks count as obfuscation. These do not: full-width letters in Chinese text,
Russian and Greek words, emoji, soft hyphens, and the invisible padding after a newsletter's preview line.
"""

import re
from functools import cache
from itertools import islice

_MAX_SEARCH_LENGTH = 10_000
# A single match in a body may be pasted text.
_MIN_BODY_MATCH_COUNT = 3
# In characters. In the footer, newsletters split their postal address with U+200C so that clients do not link it.
_FOOTER_LENGTH = 600
# Prefilter: the UTF-8 form of every character below matches this. Accented letters, quotes and Han do not.
_CANDIDATE_BYTES_PATTERN = re.compile(
    rb"[\xcc-\xd9\xe1\xf0\xf3]|\xe2(?:\x80[\x8b-\x8f\xaa-\xae]|[\x81\x92\x93])|\xef[\xb8\xbb\xbd]"
)
_NON_CANDIDATE_BYTES = bytes(range(0x80)) + bytes(range(0xE3, 0xEF))

_STYLED_LETTERS = "ɢɪɴʀʏʙʜʟᴀ-ᴢⒶ-ⓩ\U0001d400-\U0001d6a3\U0001f130-\U0001f189"
_CYRILLIC_HOMOGLYPHS = "аеорсухіјѕԁԛԝһӏАВЕКМНОРСТХУІЈЅԚԜ"
_GREEK_HOMOGLYPHS = "ονρυαιΑΒΕΖΗΙΚΜΝΟΡΤΥΧ"
# Combining marks here are those that no Latin alphabet uses.
_INVISIBLE_CHARACTERS = (
    "\u0334-\u036f\u0591-\u05bd\u061c\u064b-\u065f\u180e\u200b-\u200f\u202a-\u202d\u2060-\u206f\ufe00-\ufe0f\ufeff"
)
_INVISIBLE_CHARACTERS += "\U000e0000-\U000e01ef"
_GREEK_CYRILLIC_RANGE = "\u0370-\u052f"
_OBFUSCATION_PATTERNS = (
    f"[{_STYLED_LETTERS}]{{2}}",
    f"[A-Za-z][{_INVISIBLE_CHARACTERS}]++[A-Za-z]",
    "[A-Za-z][ａ-ｚ]",
    "\u202e[ -~]{2}",
    # A word of only Latin letters and homoglyphs, with two consecutive Latin letters. A typo in Russian has only one.
    f"(?<![A-Za-z{_GREEK_CYRILLIC_RANGE}])(?=[A-Za-z]*+[{_CYRILLIC_HOMOGLYPHS}])"
    f"(?=[A-Za-z{_GREEK_CYRILLIC_RANGE}]{{0,30}}?[A-Za-z]{{2}})"
    f"[A-Za-z{_CYRILLIC_HOMOGLYPHS}]++(?![{_GREEK_CYRILLIC_RANGE}])",
    # A Greek homoglyph between a Latin letter and a lower-case one. Scientific terms such as TNFα do not match.
    f"[A-Za-z][{_GREEK_HOMOGLYPHS}][a-z]",
)
_SPLIT_HAN_PATTERN = (
    f"[{_INVISIBLE_CHARACTERS}](?<=[\u4e00-\u9fff].)[{_INVISIBLE_CHARACTERS}]*+"
    f"[\u4e00-\u9fff]{{1,2}}[{_INVISIBLE_CHARACTERS}]++[\u4e00-\u9fff]"
)


def has_obfuscated_words(text: str, min_match_count: int = _MIN_BODY_MATCH_COUNT) -> bool:
    if text.isascii():
        return False
    if len(text) > 2 * _FOOTER_LENGTH:
        text = text[:-_FOOTER_LENGTH] + text[-_FOOTER_LENGTH:].replace("\u200c", "")
    text = text[:_MAX_SEARCH_LENGTH]
    if not _CANDIDATE_BYTES_PATTERN.search(text.encode().translate(None, _NON_CANDIDATE_BYTES)):
        return False
    non_ascii_words = " ".join([word for word in dict.fromkeys(text.split()) if not word.isascii()])
    return (
        len(list(islice(_compile_obfuscation_pattern().finditer(non_ascii_words), min_match_count))) == min_match_count
    )


@cache
def _compile_obfuscation_pattern() -> re.Pattern[str]:
    return re.compile("|".join([*_OBFUSCATION_PATTERNS, _SPLIT_HAN_PATTERN]))
