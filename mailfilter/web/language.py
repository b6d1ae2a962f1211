"""Selects English or Chinese, and translates. Text that has no translation is shown in English.

English text is written inline, as the argument of `_`. `chinese.toml` maps it to Chinese.
"""

import re
import tomllib
from importlib.resources import files
from typing import Literal

type Language = Literal["en", "zh"]

CHINESE_TRANSLATIONS: dict[str, dict[str, str]] = tomllib.loads(
    files(__package__).joinpath("chinese.toml").read_text("utf-8")
)

_ACCEPT_LANGUAGE_PATTERN = re.compile(r"(?:^|,)\s*(en|zh)(?:-[\w-]*)?\s*(?:;\s*q=(\d(?:\.\d*)?)\s*)?(?=,|$)")


def select_language(accept_language: str) -> Language:
    candidates = [
        (float(weight or 1), name) for name, weight in _ACCEPT_LANGUAGE_PATTERN.findall(accept_language[:500].lower())
    ]
    weight, name = max(candidates, key=lambda candidate: candidate[0], default=(0, "en"))
    return "zh" if weight and name == "zh" else "en"


class Translator:
    def __init__(self, language: Language) -> None:
        self.language = language

    def __call__(self, english: str, **values: object) -> str:
        """Translate `english` and format it with `values`. A `|` separates the singular (`n` is 1) from the plural."""
        singular, _, plural = english.partition("|")
        text = self.translate_key("text", english, singular if values.get("n") == 1 else plural or singular)
        return text.format(**values)

    def translate_key(self, table: str, name: str, english: str) -> str:
        """Look up `name` in `table` of the catalog, as for a signal's description. Default to `english`."""
        return CHINESE_TRANSLATIONS[table].get(name, english) if self.language == "zh" else english
