"""Removes encoded blocks from plain text, and applies line wrapping and bidi overrides as clients do. Never raises."""

import re

_MAX_BLOCK_COUNT = 50
_MAX_OVERRIDE_COUNT = 200
# These patterns are slow to compile and rarely needed, so they are compiled on first use.
# Only lines in the encoding's format are removed, so that words between a BEGIN and an END line are still extracted.
_ASCII_ARMOR_PATTERN = (
    r"-----BEGIN ([A-Z0-9 ]{1,40})-----[ \r]*+\n((?:[> ]*+(?:[A-Za-z]++: .*+)?\r?\n){0,8}+)"
    r"(?:[> ]*+[A-Za-z0-9+/]{60,80}+\r?\n)++(?:[> ]*+[A-Za-z0-9+/=]++\r?\n){0,2}+(?:[> ]*+-----END \1-----)?"
)
_UUENCODED_PATTERN = (
    r"begin (?<![^\n]begin )[0-7]{3,4} ([^\n]{1,1000}+)\n"
    r"(?:(?:M[ -`]{60,61}+\r?\n)++(?>[!-L][ -`]{1,61}+\r?\n)?|[!-L][ -`]{1,61}+\r?\n(?=[` ]?\r?\nend))"
    r"(?:[` ]?\r?\nend)?"
)
# An override ends at its closing mark or with its paragraph, which in text from HTML is a line break or two spaces.
_RTL_OVERRIDE_PATTERN = "\u202e((?:[^\\s\u202a-\u202e]++| (?! )){0,200}+)"
_RTL_LETTER_PATTERN = "[\u0590-\u08ff]"


def unwrap_flowed_text(data: bytes) -> bytes:
    """Join each line that ends in a space to the next, and remove that space (RFC 3676 with DelSp)."""
    data = data.replace(b"\r\n", b"\n").replace(b"\n-- \n", b"\n--\n").replace(b" \n\n", b"\n\n")
    # A continuation line repeats the quote markers.
    for quote_prefix in (b">>>", b">>", b">"):
        data = data.replace(b" \n" + quote_prefix + b" ", b"").replace(b" \n" + quote_prefix, b"")
    return data.replace(b" \n ", b"").replace(b" \n", b"")


def strip_ascii_armor(text: str) -> tuple[str, bool]:
    """Return `text` without PGP ciphertext, signatures and keys, and whether it contained ciphertext."""
    if "-BEGIN" not in text:
        return text, False
    pieces = re.split(_ASCII_ARMOR_PATTERN, text + "\n", maxsplit=_MAX_BLOCK_COUNT)
    is_encrypted = "PGP MESSAGE" in pieces[1::3]
    del pieces[1::3]
    return "\n".join(pieces), is_encrypted


def strip_page_armor(text: str) -> tuple[str, bool]:
    """Apply `strip_ascii_armor` to the `text` of an HTML page, where any run of white space may be a line break."""
    return strip_ascii_armor(re.sub(r"\s{2,}+", "\n", text.replace("\xa0", " "))) if "-BEGIN" in text else (text, False)


def strip_uuencoded_files(text: str) -> tuple[str, list[str]]:
    """Return `text` without its uuencoded files, and the names of those files."""
    if "begin " not in text:
        return text, []
    pieces = re.split(_UUENCODED_PATTERN, text, maxsplit=_MAX_BLOCK_COUNT)
    return "".join(pieces[::2]), pieces[1::2]


def apply_rtl_overrides(text: str) -> str:
    """Reverse the text after each right-to-left override into display order, unless its script is right-to-left."""
    return (
        re.sub(_RTL_OVERRIDE_PATTERN, _apply_rtl_override, text, count=_MAX_OVERRIDE_COUNT)
        if "\u202e" in text
        else text
    )


def _apply_rtl_override(match: re.Match[str]) -> str:
    return match[1] if re.search(_RTL_LETTER_PATTERN, match[1]) else match[1][::-1]
