"""Splits text into words, using jieba for Chinese. jieba's dictionary is loaded for the first Chinese text.

`normalize_dictionary` raises ValueError on a malformed site dictionary.
"""

import re
import warnings
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from unicodedata import normalize

from mailfilter.text.folding import fold_text
from mailfilter.text.words import Lexicon, has_mixed_scripts, segment_cjk, split_words

# The tags of ICTCLAS and of jieba's dictionaries.
_PART_OF_SPEECH_TAGS = frozenset(
    """
    a ad ag an b c d df dg e eng f g h i j k l loc m mg mq n ng nr nrfg nrt ns nt nw nx nz o org p per q r rg rr rz s t
    tg time u ud ug uj ul un uv uz v vd vg vi vn vq w x xc y z zg
    """.split()
)


class TokenizerConfig(NamedTuple):
    """A model's tokenizer settings. Each line of `dictionary` has a folded word and an optional frequency."""

    segmenter: str = "rjieba"
    dictionary: str = ""


def normalize_dictionary(text: str) -> str:
    """Normalize `text`, a site dictionary in jieba's format. Raise ValueError with the number of an invalid line."""
    lines = []
    for line_number, line in enumerate(normalize("NFC", text).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        entry = re.fullmatch(r"([^\s,;]+)(?: (\d{1,9}))?(?: ([a-z]+))?", " ".join(map(fold_text, line.split())))
        # Without a frequency before it, an unknown tag is the second word of a phrase, such as `Blue Whale`.
        if entry is None or (entry[3] and not entry[2] and entry[3] not in _PART_OF_SPEECH_TAGS):
            raise ValueError(
                f"line {line_number} must be one word without spaces, then an optional frequency and part of speech"
            )
        lines.append(f"{entry[1]} {int(entry[2])}" if entry[2] else entry[1])
    return "\n".join(lines)


class Tokenizer:
    def __init__(self, tokenizer_config: TokenizerConfig) -> None:
        self._tokenizer_config = tokenizer_config
        # A campaign repeats the same text many times.
        self._segment_cached = lru_cache(maxsize=256)(self._segment_uncached)

    def segment(self, text: str) -> bytes:
        """Return `text` as UTF-8 whose words are space-separated after translation by WORD_SEPARATOR_TABLE."""
        return text.encode() if text.isascii() else self._segment_cached(text)

    def _segment_uncached(self, text: str) -> bytes:
        folded = fold_text_cached(text)
        pieces = self._mixed_script_pattern.split(folded) if self._mixed_script_pattern else [folded]
        pieces[::2] = [segment_cjk(piece, lambda: self._lexicon) for piece in pieces[::2]]
        return " ".join(pieces).encode()

    def tokenize(self, text: str) -> list[str]:
        return split_words(self.segment(normalize("NFC", text)))

    @cached_property
    def _dictionary_entries(self) -> list[list[str]]:
        return [line.split() for line in self._tokenizer_config.dictionary.splitlines()]

    @cached_property
    def _mixed_script_pattern(self) -> re.Pattern[str] | None:
        """The dictionary's mixed-script words. They are matched first: jieba and rjieba agree only on Han runs."""
        words = sorted(
            (entry[0] for entry in self._dictionary_entries if has_mixed_scripts(entry[0])), key=len, reverse=True
        )
        return re.compile(f"({'|'.join(map(re.escape, words))})") if words else None

    @cached_property
    def _lexicon(self) -> Lexicon:
        segmenter: Any
        if self._tokenizer_config.segmenter == "jieba":
            segmenter = _load_python_jieba()
            lexicon = Lexicon(segmenter.lcut, lambda word: bool(segmenter.FREQ.get(word)))
        else:
            import rjieba

            # The module has its own segmenter, and a second instance doubles the load time and memory.
            segmenter = rjieba.Jieba() if self._dictionary_entries else rjieba
            lexicon = Lexicon(segmenter.cut, segmenter.has_word)
        for word, *frequency in self._dictionary_entries:
            segmenter.add_word(word, int(frequency[0]) if frequency else None, None)
        return lexicon


def _load_python_jieba() -> Any:
    with warnings.catch_warnings(action="ignore"):
        import jieba

    # By default jieba would unmarshal a cache from the shared temporary directory, which is no faster.
    segmenter = jieba.Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


# The rules search the same texts after a batch is tokenized.
fold_text_cached = lru_cache(maxsize=256)(fold_text)
get_tokenizer = lru_cache(maxsize=1)(Tokenizer)
