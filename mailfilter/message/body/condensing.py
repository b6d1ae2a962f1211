"""Reduces text to a bounded excerpt that padding and repetition cannot fill. Never raises."""

import re
from collections import deque
from functools import cache

MAX_TEXT_LENGTH = 4000
# For longer text: the length of the start that is kept verbatim, and the length reserved for new words from the end.
HEAD_LENGTH = 1500
TAIL_LENGTH = 500
# The search for new words stops after about this many characters, from each end.
MAX_SCAN_LENGTH = 2_000_000

_BLOCK_LENGTH = 1600
_MAX_WORD_LENGTH = 100
_ASCII_BYTES = bytes(range(0x80))
_CONTROL_BYTES = bytes([*range(0x09), *range(0x0E, 0x1C), 0x7F])
_WHITESPACE_TO_SPACE_TABLE = bytes.maketrans(b"\t\n\v\f\r\x1c\x1d\x1e\x1f", b" " * 9)
# Characters that render as nothing.
_INVISIBLE_CHARACTERS = _CONTROL_BYTES.decode() + (
    "\x80-\x84\x86-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f"
    "\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb\U0001d173-\U0001d17a\U000e0000-\U000e0fff"
)
_SPACE_RUN_PATTERN = re.compile(rb"   *")
_WORD_BOUNDARY_PATTERN = re.compile(r"[\s，。]|$")
_REPETITION_PATTERN = re.compile(r"(.{1,24}?)\1{4,}")


def normalize_whitespace(text: str) -> str:
    """Remove the invisible characters from `text`, and collapse each run of white space to one space."""
    return _SPACE_RUN_PATTERN.sub(b" ", _encode_with_ascii_spaces(text)).strip().decode(errors="surrogatepass")


def reduce_text(text: str, max_scan_length: int = MAX_SCAN_LENGTH) -> str:
    """Normalize the white space in `text`, and reduce it to about MAX_TEXT_LENGTH characters.

    Longer text becomes its start, the new words that follow, and the new words at its end. The search for new words
    reads about `max_scan_length` characters in each direction.
    """
    text = text.rstrip()
    if len(text) <= 2 * MAX_TEXT_LENGTH and len(text := normalize_whitespace(text)) <= MAX_TEXT_LENGTH:
        return text
    head, end = "", 0
    while len(head) < HEAD_LENGTH and end < len(text):
        start, end = end, _find_word_end(text, end + _BLOCK_LENGTH)
        head = f"{head} {normalize_whitespace(text[start:end])}".strip()
    head_end = _find_word_end(head, HEAD_LENGTH)
    head, reader = head[:head_end], _UniqueWordReader(head[head_end:] + text[end:])
    middle = reader.read_words(MAX_TEXT_LENGTH - TAIL_LENGTH - len(head), max_scan_length, reverse=False)
    return " ".join([head, *middle, *reader.read_words(TAIL_LENGTH, max_scan_length, reverse=True)[::-1]])


def truncate_middle(text: str, length: int) -> str:
    """Return the start and the end of `text`, about `length` characters in all. Its white space must be normalized."""
    if len(text) <= length:
        return text
    head_end = _find_word_end(text, length * 3 // 4, 20)
    tail_start = _find_word_end(text, len(text) - length // 4, 20)
    return f"{text[:head_end]} {text[tail_start:]}"


class _UniqueWordReader:
    """Returns each distinct word of a text once, splitting only as many blocks as needed."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._unread_offsets = deque(range(0, len(text), _BLOCK_LENGTH))
        self._seen: set[str] = set()

    def read_words(self, remaining_length: int, scan_budget: int, *, reverse: bool) -> list[str]:
        unique_words: list[str] = []
        seen = self._seen
        while self._unread_offsets and scan_budget > 0:
            words = self._split_block(self._unread_offsets[-1 if reverse else 0])
            scan_budget -= _BLOCK_LENGTH if words else 0
            for word in reversed(words) if reverse else words:
                if word in seen:
                    continue
                shortened = word
                if len(word) > _MAX_WORD_LENGTH:
                    scan_budget -= 5 * len(word)
                    shortened = truncate_middle(
                        _REPETITION_PATTERN.sub(r"\1", word), _MAX_WORD_LENGTH if word.isascii() else TAIL_LENGTH // 2
                    )
                    if shortened in seen:
                        continue
                    seen.add(shortened)
                remaining_length -= len(shortened) + 1
                if remaining_length < 0:
                    return unique_words
                seen.add(word)
                unique_words.append(shortened)
            self._unread_offsets.pop() if reverse else self._unread_offsets.popleft()
        return unique_words

    def _split_block(self, start: int) -> list[str]:
        """Return the words of the block at offset `start`. In Chinese, a clause counts as a word."""
        block = self._text[
            start and _find_word_end(self._text, start) : _find_word_end(self._text, start + _BLOCK_LENGTH)
        ]
        block = _encode_with_ascii_spaces(block).decode(errors="surrogatepass")
        return block.replace("，", "， ").replace("。", "。 ").split()


def _encode_with_ascii_spaces(text: str) -> bytes:
    """Encode `text` as UTF-8, removing invisible characters and converting all white space to ASCII spaces."""
    data = (
        text.replace("\xa0", " ").encode(errors="surrogatepass").translate(_WHITESPACE_TO_SPACE_TABLE, _CONTROL_BYTES)
    )
    if data.isascii():
        return data
    # Searching is slow, so check only the non-ASCII characters, usually few. No non-ASCII space is printable.
    non_ascii = data.translate(None, _ASCII_BYTES).decode(errors="surrogatepass")
    if non_ascii.isprintable() and not _compile_invisible_pattern().search(non_ascii):
        return data
    return " ".join(_compile_invisible_pattern().sub("", text).split()).encode(errors="surrogatepass")


def _find_word_end(text: str, offset: int, max_distance: int = _MAX_WORD_LENGTH) -> int:
    boundary = _WORD_BOUNDARY_PATTERN.search(text, offset, offset + max_distance)
    return boundary.start() if boundary else offset


@cache
def _compile_invisible_pattern() -> re.Pattern[str]:
    return re.compile(f"[{_INVISIBLE_CHARACTERS}][{_INVISIBLE_CHARACTERS}]*")
