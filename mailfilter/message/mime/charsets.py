"""Decodes a part's bytes to text. Charset labels in mail are often wrong, so a label is only a hint for detection.

Never raises: undecodable bytes become U+FFFD.
"""

import codecs
import re
from functools import cache, lru_cache

_GB_CODEC = "gb18030"
_BIG5_CODEC = "big5hkscs"
_WESTERN_CODEC = "cp1252"
_JIS_CODEC = "iso2022_jp_ext"
# In bytes. A short sample identifies the charset of most text.
_SAMPLE_SIZE = 900
_SHORT_SAMPLE_SIZE = 80
_CONCLUSIVE_CHARACTER_COUNT = 13
# In Shift_JIS. The byte is rare in other charsets.
_HIRAGANA_LEAD_BYTE = 0x82
# Labels that occur in mail, and that the WHATWG Encoding Standard omits, rejects or maps differently.
_CODECS_BY_MAIL_LABEL = {
    "cp936": _GB_CODEC, "ms936": _GB_CODEC, "windows-936": _GB_CODEC,
    "euc-cn": _GB_CODEC, "euccn": _GB_CODEC, "gb-2312": _GB_CODEC,
    "cp950": _BIG5_CODEC, "ms950": _BIG5_CODEC, "big-5": _BIG5_CODEC, "cp932": "cp932", "cp949": "cp949",
    "hz-gb-2312": "hz", "hz": "hz", "utf-7": "utf-7", "unicode-1-1-utf-7": "utf-7", "iso-2022-kr": "iso2022_kr",
    "iso-2022-jp": _JIS_CODEC, "cp874": "cp874", "us-ascii": "", "ascii": "",
}  # fmt: skip
_SEVEN_BIT_CODECS = frozenset({"hz", "utf-7", _JIS_CODEC, "iso2022_jp", "iso2022_kr"})
# Software declares these by default, so they are weak evidence.
_DEFAULT_CODECS = frozenset({"", "utf-8", _WESTERN_CODEC})
_MULTIBYTE_CODECS = frozenset({_GB_CODEC, _BIG5_CODEC, "cp932", "shift_jis", "euc_jp", "cp949", "euc_kr"})
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_ASCII_BYTES = bytes(range(0x80))
_ASCII_CHARACTERS = frozenset(_ASCII_BYTES.decode())
# Byte classes: " " is never part of a multibyte character, "a" may be a trail byte, and "#" is an 8-bit byte.
_BYTE_CLASS_TABLE = b" " * 0x30 + b"a" * 0x50 + b"#" * 0x80
_REPEATED_CHARACTER_PATTERN = re.compile(rb"([\x80-\xff].)\1{2,}")
_META_CHARSET_PATTERN = re.compile(rb"""<(?:meta|\?xml)[^<>]{0,200}?(?:charset|encoding)\s*+=\s*+["']?([\w-]+)""", re.I)


@lru_cache(maxsize=256)
def lookup_codec(label: bytes) -> str:
    """Return the Python codec for `label`, or "" if `label` does not determine how to decode 8-bit bytes."""
    name = label.decode("latin-1").strip("\"' \t").lower()
    if not name or name in _CODECS_BY_MAIL_LABEL:
        return _CODECS_BY_MAIL_LABEL.get(name, "")
    from webencodings import lookup

    encoding = lookup(name) or lookup(name.replace("_", "-"))
    if encoding is None or encoding.name in ("replacement", "x-user-defined"):
        return ""
    return _GB_CODEC if encoding.name == "gbk" else str(encoding.codec_info.name)


def decode_html(data: bytes, label: bytes) -> str:
    """Decode `data`, preferring the charset that the page declares if `label` may be only a default."""
    # HZ, the only 7-bit charset that cannot be detected from its content, uses a tilde as its escape.
    is_ambiguous = (not data.isascii() or 0x7E in data) and lookup_codec(label) in _DEFAULT_CODECS
    meta_match = _META_CHARSET_PATTERN.search(data, 0, 100_000) if is_ambiguous else None
    return decode_text(
        data, meta_match[1] if meta_match and lookup_codec(meta_match[1][:40]) not in _DEFAULT_CODECS else label
    )


def decode_text(data: bytes, label: bytes = b"") -> str:
    codec = lookup_codec(label[:40])
    if codec.startswith("utf-16"):
        if not data.startswith(_BYTE_ORDER_MARKS) and (0 in data or not _is_other_than_utf16(data[:_SAMPLE_SIZE])):
            return data.decode(codec, "replace")
        codec = ""
    if not data.isascii():
        if codec == "utf-8" and "\ufffd" not in (text := data.decode(codec, "replace")):
            return text
        return data.decode(_detect_codec(data, "" if codec in _SEVEN_BIT_CODECS else codec), "replace")
    if codec == "utf-7":  # UTF-7 can encode a lone surrogate
        return data.decode(codec, "replace").encode(errors="replace").decode()
    if codec in _SEVEN_BIT_CODECS:
        return _decode_seven_bit(data, codec)
    return _decode_seven_bit(data, _JIS_CODEC) if 0x1B in data and b"\x1b$B" in data else data.decode()


def _decode_seven_bit(data: bytes, codec: str) -> str:
    try:
        return data.decode(codec, "replace")
    except RuntimeError:  # CPython's ISO 2022 decoders raise this on some escapes
        return data.decode()


def _is_other_than_utf16(sample: bytes) -> bool:
    return bool(_try_decode(sample, "utf-8") or _detect_chinese_codec(sample, "", 4, 0.7))


def _detect_codec(data: bytes, declared_codec: str) -> str:
    """Return the codec for the 8-bit `data`. `declared_codec` comes from its label, and may be ""."""
    if data.startswith(_BYTE_ORDER_MARKS):
        return "utf-32" if data.startswith(codecs.BOM_UTF32_LE) else "utf-16"
    sample = _take_sample(data)
    if _try_decode(sample[:_SHORT_SAMPLE_SIZE], "utf-8") and _try_decode(sample, "utf-8"):
        # Short GBK or Big5 text can be valid UTF-8 by chance, but it then decodes to two-byte characters only.
        if (
            declared_codec == "utf-8"
            or len(high_bytes := sample.translate(None, _ASCII_BYTES)) > 12
            or max(high_bytes) >= 0xE0
        ):
            return "utf-8"
        return _detect_chinese_codec(sample, declared_codec, 1 if declared_codec == _GB_CODEC else 2, 1.0) or "utf-8"
    if sample.count(_HIRAGANA_LEAD_BYTE) > _CONCLUSIVE_CHARACTER_COUNT and _try_decode(sample, "cp932"):
        return "cp932"
    sample = sample.replace(b"\xa0\xa0", b"  ")  # Western indentation, which is also valid GBK
    byte_classes = sample.translate(_BYTE_CLASS_TABLE)
    if declared_codec in _MULTIBYTE_CODECS or b"##" in byte_classes or b"#a#" in byte_classes:
        return _detect_multibyte_codec(sample, declared_codec)
    if declared_codec == "utf-8" and _try_decode(data[:100_000], declared_codec):
        return declared_codec
    return _WESTERN_CODEC if declared_codec in _DEFAULT_CODECS else declared_codec


def _detect_multibyte_codec(sample: bytes, declared_codec: str) -> str:
    """Return the codec for a `sample` that is not UTF-8 and may contain two-byte characters."""
    fits_other_codec = (
        declared_codec not in _DEFAULT_CODECS
        and declared_codec not in (_GB_CODEC, _BIG5_CODEC)
        and _try_decode(sample, declared_codec)
    )
    if not fits_other_codec and (
        chinese_codec := _detect_chinese_codec(
            sample[:_SHORT_SAMPLE_SIZE], declared_codec, _CONCLUSIVE_CHARACTER_COUNT, 0.6
        )
    ):
        return chinese_codec
    sample = _REPEATED_CHARACTER_PATTERN.sub(rb"\1", sample)[: _SAMPLE_SIZE // 3]
    if chinese_codec := _detect_chinese_codec(sample, declared_codec, *((4, 0.7) if fits_other_codec else (2, 0.5))):
        return chinese_codec
    high_byte_count = len(sample.translate(None, _ASCII_BYTES))
    is_short_run = high_byte_count < 12 and b"####" in sample.translate(_BYTE_CLASS_TABLE)
    if is_short_run and not fits_other_codec and declared_codec != _BIG5_CODEC and _try_decode(sample, "gb2312"):
        return _GB_CODEC  # too short for statistics, but GB2312 is strict enough that valid decoding is evidence
    fits_declared = fits_other_codec or (declared_codec and _try_decode(sample, declared_codec))
    if fits_declared and (
        high_byte_count < (4 if declared_codec in _DEFAULT_CODECS else 16)
        or (fits_other_codec and declared_codec not in _MULTIBYTE_CODECS)
    ):
        return declared_codec
    detected_codec = _run_charset_detector(sample)
    if (
        fits_declared
        and {detected_codec, declared_codec} == {_GB_CODEC, _BIG5_CODEC}
        and high_byte_count > _SHORT_SAMPLE_SIZE
    ):
        return declared_codec  # this much text in the other charset would have contained common characters
    prefers_detected = (detected_codec in _MULTIBYTE_CODECS or declared_codec in _DEFAULT_CODECS) and _try_decode(
        sample, detected_codec
    )
    return declared_codec if fits_declared and not prefers_detected else detected_codec


def _take_sample(data: bytes) -> bytes:
    """Return _SAMPLE_SIZE bytes of `data`, from the first word with consecutive 8-bit bytes, or else with one."""
    byte_classes = data.translate(_BYTE_CLASS_TABLE)
    first_offset = byte_classes.index(b"#")
    if (run_offset := byte_classes.find(b"##", first_offset)) > first_offset + _SHORT_SAMPLE_SIZE:
        first_offset = max(byte_classes.rfind(b" ", first_offset, run_offset), first_offset)
    start = byte_classes.rfind(b" ", max(first_offset - 20, 0), first_offset) + 1 or (
        first_offset if first_offset > 20 else 0
    )
    return data[start : start + _SAMPLE_SIZE]


def _detect_chinese_codec(sample: bytes, declared_codec: str, min_count: int, min_fraction: float) -> str:
    """Return the Chinese codec that decodes `sample` to the most distinct common characters.

    Return "" unless they number at least `min_count` and are at least `min_fraction` of the distinct non-ASCII ones.
    """
    best_codec, best_count = "", min_count - 1
    for codec in (_BIG5_CODEC, _GB_CODEC) if declared_codec == _BIG5_CODEC else (_GB_CODEC, _BIG5_CODEC):
        characters = set(_try_decode(sample, codec)) - _ASCII_CHARACTERS
        common_count = len(characters & _load_common_chinese())
        if common_count > best_count and common_count >= min_fraction * len(characters):
            if common_count >= _CONCLUSIVE_CHARACTER_COUNT:
                return codec
            best_codec, best_count = codec, common_count
    return best_codec


@lru_cache(maxsize=256)
def _run_charset_detector(sample: bytes) -> str:
    from turbohtml.detect import Detection, detect

    # The detector would trust a <meta> tag or a leading byte-order mark, so disable both.
    text = b" " + sample.replace(b"<", b">")
    # A long sample may be truncated inside a character, which would exclude the correct charset.
    variants = [text] if len(sample) < _SAMPLE_SIZE // 3 else [text, text[:-1]]
    matches = [detect(variant, Detection(excluded=frozenset({"UTF-8"}))) for variant in variants]
    detected_codecs = [lookup_codec((match.encoding or "").encode()) or _WESTERN_CODEC for match in matches]
    # Prefer other multibyte charsets to Shift_JIS, which accepts almost any single byte as half-width kana.
    return max(detected_codecs, key=lambda codec: (codec in _MULTIBYTE_CODECS, codec != "cp932"))


def _try_decode(sample: bytes, codec: str) -> str:
    """Return `sample` decoded with `codec`, or "" if more than 1 in 8 of its non-ASCII characters are invalid."""
    text = sample.decode(codec, "replace")
    if "\ufffd" not in text:
        return text
    non_ascii_count = len(text) - len(text.encode("ascii", "ignore"))
    is_truncated = text.endswith("\ufffd") and len(sample) >= _SHORT_SAMPLE_SIZE
    return text if (text.count("\ufffd") - is_truncated) * 8 <= non_ascii_count else ""


@cache
def _load_common_chinese() -> frozenset[str]:
    from mailfilter.message.mime.common_chinese import COMMON_CHINESE_CHARACTERS

    return COMMON_CHINESE_CHARACTERS
