"""Extracts the visible text and hyperlinks of an RTF file, or the HTML that Outlook wraps in RTF (MS-OXRTFEX).

Never raises: once the budget or the length limit is reached, the text read so far is returned. striprtf has no such
bound, and does not read the wrapped HTML.
"""

import binascii
import re
from typing import Literal, NamedTuple

from mailfilter.message.attachments.budget import STEP_COST, Budget
from mailfilter.message.mime.charsets import lookup_codec

_TOKEN_COST = STEP_COST // 8
_MAX_LINK_COUNT = 20
# Groups that are not displayed, and that may lack the \* marker.
_IGNORED_DESTINATIONS = frozenset(b"fonttbl colortbl stylesheet info pict objdata listtable revtbl nonshppict".split())
# Groups that are displayed in spite of the \* marker: a text box is inside a shape's instructions.
_DISPLAYED_DESTINATIONS = frozenset({b"shptxt", b"dptxbxtext"})
_TEXT_BY_CONTROL_WORD = dict.fromkeys(b"par line sect page cell row nestcell".split(), "\n") | {
    b"tab": "\t", b"emdash": "—", b"endash": "–", b"bullet": "•", b"emspace": " ", b"enspace": " ",
    b"lquote": "‘", b"rquote": "’", b"ldblquote": "“", b"rdblquote": "”",
}  # fmt: skip
_TEXT_BY_CONTROL_SYMBOL = {b"~": " ", b"_": "-", b"\n": "\n", b"\r": "\n"}
_CODE_PAGES_BY_FONT_CHARSET = {
    128: 932, 129: 949, 134: 936, 136: 950, 161: 1253, 162: 1254, 163: 1258, 177: 1255, 178: 1256, 186: 1257,
    204: 1251, 222: 874, 238: 1250,
}  # fmt: skip
_STATE_WORDS = b"ansicpg bin deff f fcharset fldinst htmlrtf plain u uc v".split()
_SIGNIFICANT_WORDS = b"|".join(
    [*_STATE_WORDS, *_TEXT_BY_CONTROL_WORD, *_IGNORED_DESTINATIONS, *_DISPLAYED_DESTINATIONS]
)
# Formatting words are most of a file, so each match first skips them without a Python iteration.
_TOKEN_PATTERN = re.compile(
    rb"(?:[\r\n]++|\\(?!(?:" + _SIGNIFICANT_WORDS + rb")(?![a-zA-Z]))[a-zA-Z]++(?:-?\d++)? ?)*+"
    rb"(?:(?P<marker>\\\*\s*+)?\\(?P<word>[a-zA-Z]++)(?:(?P<number>-?\d{1,10})\d*+)? ?"
    rb"|(?P<text>(?:[^\\{}]++|\\'[0-9a-fA-F]{2})++)|\\(?P<symbol>.)|(?P<brace>[{}]))",
    re.S,
)
_HYPERLINK_PATTERN = re.compile(r'HYPERLINK\s++(?:\\\w\s++)?"?([^"\s]++)', re.I)


class _GroupState(NamedTuple):
    destination: Literal["text", "field", "ignored"] = "text"
    # None selects the document's default font.
    font: int | None = None
    # The number of bytes after a \u character that are its fallback for old readers.
    fallback_length: int = 1
    is_hidden: bool = False


def extract_rtf_text(data: bytes, budget: Budget, max_length: int) -> str:
    """Return up to `max_length` characters of the text in `data`, followed by its link targets."""
    reader = _RtfReader(is_html=False)
    text = reader.read_text(data, budget, max_length)
    return "\n".join([text, *_HYPERLINK_PATTERN.findall(reader.get_text("field"))[:_MAX_LINK_COUNT]])


def extract_wrapped_html(data: bytes, budget: Budget, max_length: int) -> str:
    """Return up to `max_length` characters of the HTML that `data` was converted from, or "" if there is none."""
    return _RtfReader(is_html=True).read_text(data, budget, max_length) if b"\\fromhtml1" in data[:200] else ""


class _RtfReader:
    def __init__(self, *, is_html: bool) -> None:
        self._is_html = is_html
        self._state = _GroupState()
        self._code_page, self._default_font = 1252, 0
        self._code_pages_by_font: dict[int | None, int] = {}
        # Runs of (codec, bytes). They are decoded last, because a token may end within a character.
        self._runs: dict[str, list[tuple[str, bytearray]]] = {"text": [], "field": []}
        self._pending_fallback_length = 0

    def read_text(self, data: bytes, budget: Budget, max_length: int) -> str:
        stack: list[_GroupState] = []
        offset = 0
        while budget.remaining > _TOKEN_COST and (token := _TOKEN_PATTERN.match(data, offset)):
            budget.consume(_TOKEN_COST)
            offset = token.end()
            marker, word, number, text, symbol, brace = token.groups()
            if brace:
                self._pending_fallback_length = 0
                if brace == b"{":
                    stack.append(self._state)
                elif stack:
                    self._state = stack.pop()
            elif word == b"bin":
                offset += max(int(number or 0), 0)
            elif word:
                self._apply_control_word(word, int(number) if number else None, is_optional=bool(marker))
            elif symbol in _TEXT_BY_CONTROL_SYMBOL:
                self._append_text(_TEXT_BY_CONTROL_SYMBOL[symbol])
            elif self._state.destination != "ignored" and (text or symbol in b"\\{}"):
                self._append_bytes(_decode_hex_escapes(text[: 4 * max_length]) if text else symbol)
        return self.get_text("text")[:max_length]

    def get_text(self, destination: str) -> str:
        return "".join([run.decode(codec, "replace") for codec, run in self._runs[destination]])

    def _apply_control_word(self, word: bytes, number: int | None, *, is_optional: bool) -> None:
        state = self._state
        if word == b"fldinst":
            self._state = state._replace(destination="field", is_hidden=False)
            self._append_text("\n")
        elif word in _DISPLAYED_DESTINATIONS or (word == b"htmltag" and self._is_html):
            self._state = state._replace(destination="text", is_hidden=False)
        elif is_optional or word in _IGNORED_DESTINATIONS:
            self._state = state._replace(destination="ignored")
        elif word in _TEXT_BY_CONTROL_WORD:
            self._append_text(_TEXT_BY_CONTROL_WORD[word])
        elif word == (b"htmlrtf" if self._is_html else b"v"):
            self._state = state._replace(is_hidden=number != 0)
        elif word == b"plain":
            self._state = state._replace(font=None, is_hidden=state.is_hidden and self._is_html)
        elif number is not None:
            self._apply_encoding_word(word, number)

    def _apply_encoding_word(self, word: bytes, number: int) -> None:
        match word:
            case b"u":
                self._append_run("utf-16-le", (number & 0xFFFF).to_bytes(2, "little"))
                self._pending_fallback_length = self._state.fallback_length
            case b"uc":
                self._state = self._state._replace(fallback_length=max(number, 0))
            case b"f":
                self._state = self._state._replace(font=number)
            case b"fcharset" if number in _CODE_PAGES_BY_FONT_CHARSET:
                self._code_pages_by_font[self._state.font] = _CODE_PAGES_BY_FONT_CHARSET[number]
            case b"deff":
                self._default_font = number
            case b"ansicpg":
                self._code_page = number

    def _append_bytes(self, data: bytes) -> None:
        skipped_length = min(self._pending_fallback_length, len(data))
        self._pending_fallback_length -= skipped_length
        if data := data[skipped_length:]:
            font = self._default_font if self._state.font is None else self._state.font
            code_page = self._code_pages_by_font.get(font, self._code_page)
            self._append_run(lookup_codec(b"cp%d" % code_page) or "utf-8", data)

    def _append_text(self, text: str) -> None:
        self._append_run("utf-8", text.encode())

    def _append_run(self, codec: str, data: bytes) -> None:
        if self._state.destination == "ignored" or self._state.is_hidden:
            return
        runs = self._runs[self._state.destination]
        if not runs or runs[-1][0] != codec:
            runs.append((codec, bytearray()))
        runs[-1][1].extend(data)


def _decode_hex_escapes(text: bytes) -> bytes:
    r"""Decode each \'hh in `text` by rewriting it as quoted-printable. Line breaks in RTF source are not text."""
    return binascii.a2b_qp(text.translate(None, b"\r\n").replace(b"=", b"=3D").replace(b"\\'", b"="))
