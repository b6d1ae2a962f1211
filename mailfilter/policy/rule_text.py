"""Indexes the rules' text conditions, and searches a text for all of them at once, in linear time, with RE2.

`TextIndex.add` raises ValueError for an invalid pattern. Searching never raises, and returns a bit mask of rules.
"""

import re
import unicodedata
from collections.abc import Callable

import re2

from mailfilter.message.body.condensing import normalize_whitespace
from mailfilter.text.folding import convert_to_simplified, detect_language, fold_text
from mailfilter.text.words import FILLER_AND_PUNCTUATION

# RE2's limit in bytes for one multi-pattern automaton. It allocates only the states that it reaches.
_MAX_AUTOMATON_SIZE = 64 << 20
_FILLER_BYTES = FILLER_AND_PUNCTUATION.encode()
_ASCII_WORD_GAP_PATTERN = re.compile(rb"(?<=\w)[%s]++(?=\w)" % re.escape(_FILLER_BYTES))
_REGEX_PATTERN = re.compile("/(.+)/i?")
_NON_ASCII_RUN_PATTERN = re.compile(r"[^\0-\x7f]+")
_GLOB_TOKEN_PATTERN = re.compile(r"(\*+|\?)|\[(!?)([^]]+)]|(.)")


class TextIndex:
    """Patterns and texts are folded alike, and compared in one of three forms.

    The default form is that of `fold_text`. A pattern with Han and no punctuation also matches words that are split by
    filler, as in 发*票. A pattern with a symbol that `fold_text` drops, such as € or an emoji, keeps all symbols.
    """

    def __init__(self) -> None:
        self._folded, self._without_filler, self._with_symbols = _PatternSet(), _PatternSet(), _PatternSet()
        self._regexes_without_filler = _PatternSet()

    def add(self, pattern: str, rule_bit: int) -> None:
        """Add a substring or a `/regular expression/`."""
        if regex := _REGEX_PATTERN.fullmatch(pattern.strip()):
            self._add_regex(regex[1], rule_bit)
        elif _has_symbol(pattern):
            self._with_symbols.add_literal(_fold_keeping_symbols(pattern), rule_bit)
        elif not (folded := _fold(pattern)).strip() and pattern:
            raise ValueError("it has only invisible characters")
        elif detect_language(folded) and set(folded).intersection(FILLER_AND_PUNCTUATION) <= {" "}:
            self._without_filler.add_literal(folded.replace(" ", ""), rule_bit)
        else:
            self._folded.add_literal(folded, rule_bit)

    def add_glob(self, glob: str, rule_bit: int) -> None:
        """Add a pattern for a whole file name. Windows ignores a name's trailing dots and spaces."""
        self._add_regex(f"^{_GLOB_TOKEN_PATTERN.sub(_translate_glob_token, glob)}[. ]*$", rule_bit)

    def compile(self) -> None:
        for patterns in (self._folded, self._without_filler, self._regexes_without_filler, self._with_symbols):
            patterns.compile()

    def match(self, text: str, folded_text: str | None = None) -> int:
        """Search `text`, whose white space must be normalized. `folded_text` is its `fold_text`, if that is known."""
        if text.isascii():
            folded = text.encode().lower()
            return self._folded.match(folded) | (self._with_symbols.match(folded) if self._with_symbols else 0)
        folded_text, language = _convert_japanese(folded_text or fold_text(unicodedata.normalize("NFC", text)))
        folded = folded_text.encode()
        mask = self._folded.match(folded)
        if language and (self._without_filler or self._regexes_without_filler):
            mask |= self._match_without_filler(folded)
        if self._with_symbols:
            mask |= self._with_symbols.match(_fold_keeping_symbols(text).encode())
        return mask

    def _match_without_filler(self, folded: bytes) -> int:
        joined = folded.translate(None, _FILLER_BYTES)
        if regex_mask := self._regexes_without_filler.match(joined):
            # An ASCII alternative, as in /发票|sex/, must not match across words, as in "is extra".
            segments = (segment.translate(None, _FILLER_BYTES) for segment in _ASCII_WORD_GAP_PATTERN.split(folded))
            regex_mask &= self._regexes_without_filler.match(b" ".join(segments))
        return regex_mask | self._without_filler.match(joined)

    def _add_regex(self, regex: str, rule_bit: int) -> None:
        if _has_symbol(regex):
            self._with_symbols.add_regex(_fold_regex(regex, _fold_keeping_symbols), rule_bit)
            return
        folded = _fold_regex(regex, _fold)
        self._folded.add_regex(folded, rule_bit)
        if detect_language(folded):
            self._regexes_without_filler.add_regex(folded, rule_bit)


class _PatternSet:
    """Literals share one automaton. Regular expressions could make that exponentially large, so each runs separately,
    and only if one search for the literal parts of all of them finds its own.
    """

    def __init__(self) -> None:
        self._literal_masks: list[int] = []
        self._regex_masks: list[int] = []
        options = re2.Options()
        options.max_mem = _MAX_AUTOMATON_SIZE
        options.log_errors = False
        self._literals, self._regexes = re2.Set.SearchSet(options), re2.Filter()

    def __bool__(self) -> bool:
        return bool(self._literal_masks or self._regex_masks)

    def add_literal(self, literal: str, rule_bit: int) -> None:
        # Folding turns a symbol into a space, and a typographic apostrophe into a quotation mark.
        words = [re.sub(r"""\\['"]""", """['"]""", re2.escape(word)) for word in literal.split()]
        # A space at either end stands for a word boundary.
        start, end = (r"\b" if re.search(edge, literal, re.A) else "" for edge in (r"^ +\w", r"\w +$"))
        self._literals.Add(start + " +".join(words) + end)
        self._literal_masks.append(rule_bit)

    def add_regex(self, regex: str, rule_bit: int) -> None:
        options = re2.Options()
        options.case_sensitive = options.log_errors = False
        options.never_capture = True
        try:
            re2.compile(regex, options)  # unlike `Filter.Add`, it reports the cause
        except re2.error as error:
            raise ValueError(f"{error.args[0].decode(errors='replace')} (the syntax is RE2's)") from None
        self._regexes.Add(regex, options)
        self._regex_masks.append(rule_bit)

    def compile(self) -> None:
        try:
            if self._literal_masks:
                self._literals.Compile()
            if self._regex_masks:
                self._regexes.Compile()
        except re2.error:
            raise ValueError("the patterns are too large in total") from None

    def match(self, text: bytes) -> int:
        mask = 0
        for index in (self._literal_masks and self._literals.Match(text)) or ():
            mask |= self._literal_masks[index]
        for index in (self._regex_masks and self._regexes.Match(text)) or ():
            mask |= self._regex_masks[index]
        return mask


def _fold(text: str) -> str:
    return _convert_japanese(fold_text(unicodedata.normalize("NFC", text)))[0]


def _convert_japanese(folded: str) -> tuple[str, str]:
    """Return the text and its language. Simplify Japanese too, since a pattern of only kanji folds as Chinese."""
    language = detect_language(folded)
    return convert_to_simplified(folded) if language == "japanese" else folded, language


def _fold_keeping_symbols(text: str) -> str:
    folded = normalize_whitespace(unicodedata.normalize("NFKC", text).casefold())
    return convert_to_simplified(folded) if detect_language(folded) else folded


def _has_symbol(pattern: str) -> bool:
    candidates = (character for character in pattern if unicodedata.category(character).startswith(("S", "P")))
    return any(_fold(character).isspace() for character in candidates if not character.isascii())


def _fold_regex(regex: str, fold: Callable[[str], str]) -> str:
    """Fold the non-ASCII characters of `regex`. Those that become ASCII punctuation stay literal."""
    return _NON_ASCII_RUN_PATTERN.sub(lambda run: str(re2.escape(fold(run[0]))), regex)


def _translate_glob_token(token: re.Match[str]) -> str:
    wildcard, negation, characters, literal = token.groups()
    if wildcard:
        return "." if wildcard == "?" else ".*"
    if characters:
        return f"[{'^' * bool(negation)}{'-'.join(map(re2.escape, characters.split('-')))}]"
    return str(re2.escape(literal))
