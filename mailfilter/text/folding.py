"""Folds text to a canonical form, which reverses the obfuscation of single letters. Never raises on parsed mail."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

# Applied to non-ASCII text: matches all but the most common characters that are already folded.
_UNCOMMON_CHARACTER_PATTERN = "[^\xe0-\xf6\xf8-\xff\u0430-\u044f\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fff\uac00-\ud7a3]"
# Arabic, Hebrew and Indic combining marks that follow a letter of a script that does not use them.
_STRAY_MARKS_PATTERN = r"[^\w\0-\x7f](?<=[\0-\u052f\u4e00-\u9fff].)[^\w\0-\x7f]*"
_ASCII_BYTES = bytes(range(0x80))
# Punctuation maps to ASCII punctuation that is an equally strong word separator.
_PUNCTUATION_TO_ASCII = (
    dict.fromkeys("。｡…", "!") | dict.fromkeys("、､", ";") | dict.fromkeys("ʼ‘’“”《》〈〉「」『』【】—", '"')
)
_STYLED_LETTER_NAME_PATTERN = r"LATIN (?:LETTER SMALL CAPITAL|CAPITAL LETTER|SMALL LETTER|SMALL LETTER SCRIPT) ([A-Z])$"
_HOMOGLYPHS = "аеорсухіјѕԁԛԝһӏғкАВЕКМНОРСТХУІЈЅԚԜονρυαικΑΒΕΖΗΙΚΜΝΟΡΤΥΧ"
_LATIN_EQUIVALENTS = "aeopcyxijsdqwhlfkABEKMHOPCTXYIJSQWovpuaikABEZHIKMNOPTYX"
_TO_LATIN_TABLE = str.maketrans(_HOMOGLYPHS, _LATIN_EQUIVALENTS)
_TO_CYRILLIC_TABLE = str.maketrans("aeopcyxkABEKMHOPCTXY", "аеорсухкАВЕКМНОРСТХУ")
# In UTF-8, these bytes start Greek and Cyrillic letters, kana, and Han.
_NON_GREEK_CYRILLIC_LEAD_BYTES = bytes(range(0xCE)) + bytes(range(0xD5, 0x100))
_NON_CJK_LEAD_BYTES = bytes(range(0xE3)) + bytes(range(0xEA, 0xF0)) + bytes(range(0xF1, 0x100))


def fold_text(text: str) -> str:
    """Return `text` in lower case and Simplified Chinese, with plain letters and ASCII punctuation.

    Styled letters and homoglyphs are replaced. `text` must already be in NFC, as it is in an excerpt.
    """
    non_ascii_bytes = text.encode().translate(None, _ASCII_BYTES)
    characters = non_ascii_bytes.decode()
    if non_ascii_bytes.translate(None, _NON_GREEK_CYRILLIC_LEAD_BYTES):
        text = _replace_homoglyphs(text)
        characters = _extract_non_ascii(text)
    has_marks = False
    for character in set(characters if len(characters) < 100 else _compile_uncommon_pattern().findall(characters)):
        if (folded := _fold_character(character)) != character:
            text = text.replace(character, folded)
        elif not character.isalnum():
            has_marks = True
    if has_marks:
        text = re.sub(_STRAY_MARKS_PATTERN, "", text)
    if "\u3099" in text or "\u309a" in text:  # half-width kana has separate voicing marks
        text = unicodedata.normalize("NFC", text)
    text = text.encode().lower().decode()
    return convert_to_simplified(text) if detect_language(text) == "chinese" else text


def detect_language(folded: str) -> str:
    """Return "japanese" if a quarter or more of the kana and Han are kana, "chinese" for other Han text, or ""."""
    lead_bytes = b"" if folded.isascii() else folded.encode().translate(None, _NON_CJK_LEAD_BYTES)
    kana_count = lead_bytes.count(0xE3)
    return "japanese" if kana_count > 1 and 4 * kana_count >= len(lead_bytes) else "chinese" if lead_bytes else ""


def convert_to_simplified(text: str) -> str:
    return _load_simplified_converter()(text)


@lru_cache(maxsize=8192)
def _fold_character(character: str) -> str:
    if character in _PUNCTUATION_TO_ASCII:
        return _PUNCTUATION_TO_ASCII[character]
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    # After NFC, a remaining combining accent is only decoration.
    if category == "Cf" or (
        category[0] == "M" and name.startswith(("COMBINING", "VARIATION")) and "KATAKANA" not in name
    ):
        return ""
    if styled_letter := re.search(_STYLED_LETTER_NAME_PATTERN, name):
        return styled_letter[1].lower()
    if character == "\u0e33":  # a Thai vowel, which NFKC would decompose
        return character
    folded = unicodedata.normalize("NFKC", character).casefold()
    if category[0] == "S" and len(folded) > 1 and "IDEOGRAPH" not in name:  # ™ must not add "tm" to a word
        return " "
    folded = unicodedata.normalize("NFC", folded).replace("i\u0307", "i")
    return "".join(part if part.isascii() or unicodedata.category(part)[0] in "LMN" else " " for part in folded)


def _extract_non_ascii(text: str) -> str:
    return text.encode().translate(None, _ASCII_BYTES).decode()


def _replace_homoglyphs(text: str) -> str:
    """Convert each word that mixes Latin with Greek or Cyrillic to a single script that has all its letters."""
    # Styled letters count as Latin, and invisible characters must not split a word.
    for character in set(_extract_non_ascii(text)):
        if (folded := _fold_character(character)).isascii():
            text = text.replace(character, folded)
    non_ascii = _extract_non_ascii(text)
    greek_cyrillic = re.findall("[\u0370-\u052f]", non_ascii[:200])
    # In Latin text, even a word of only homoglyphs is Latin.
    if (
        len(greek_cyrillic) * 2 < len(text) - len(non_ascii) - text.count(" ")
        and "".join(greek_cyrillic).translate(_TO_LATIN_TABLE).isascii()
    ):
        return text.translate(_TO_LATIN_TABLE)
    if not re.search("[A-Za-z](?:(?=[\u0370-\u052f])|(?<=[\u0370-\u052f].))", text):
        return text
    return re.sub("[A-Za-z\u0370-\u052f]+", _convert_to_single_script, text)


def _convert_to_single_script(match: re.Match[str]) -> str:
    word = match[0]
    latin_count = len(word.encode("ascii", "ignore"))
    if not 0 < latin_count < len(word):
        return word
    latin, cyrillic = word.translate(_TO_LATIN_TABLE), word.translate(_TO_CYRILLIC_TABLE)
    can_be_cyrillic = not cyrillic.encode("ascii", "ignore")
    if latin.isascii() and (not can_be_cyrillic or 2 * latin_count >= len(word)):
        return latin
    return cyrillic if can_be_cyrillic else word


@cache
def _compile_uncommon_pattern() -> re.Pattern[str]:
    """Compile the pattern lazily: its large ranges take milliseconds, and English mail does not need it."""
    return re.compile(_UNCOMMON_CHARACTER_PATTERN)


@cache
def _load_simplified_converter() -> Callable[[str], str]:
    from opencc import OpenCC

    convert: Callable[[str], str] = OpenCC("t2s").convert
    return convert
