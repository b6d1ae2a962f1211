"""Normalizes a domain or address that was typed with an input method or pasted from a document. Never raises."""

import unicodedata


def normalize_typed_address(text: str) -> str:
    """Return `text` in NFKC, with `。` as a dot and without invisible format characters. ASCII is unchanged."""
    if text.isascii():
        return text
    visible_text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return unicodedata.normalize("NFKC", visible_text).replace("。", ".")
