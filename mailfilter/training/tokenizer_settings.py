"""Detects changes to this host's tokenization: different settings, or different library versions.

The model carries its tokenizer configuration to every host. A change is therefore detected against a local stamp
file, not against the model: otherwise two hosts with different settings would alternately refit forever.
"""

import os
import unicodedata
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from mailfilter.config.loading import read_text_file
from mailfilter.config.settings import Settings
from mailfilter.errors import ConfigError
from mailfilter.store.files import translate_os_errors, write_atomically
from mailfilter.text.tokenizer import TokenizerConfig, normalize_dictionary

# Existing homes have used this file name since the first release.
_STAMP_FILE_NAME = "recipe.stamp"
_LIBRARIES = ("jieba", "opencc", "rjieba")


def load_tokenizer_config(settings: Settings) -> TokenizerConfig:
    path = settings.dictionary
    try:
        return TokenizerConfig(settings.segmenter, _clean_dictionary_cached(read_text_file(path)) if path else "")
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


@cache
def get_library_versions() -> str:
    """Return the tokenizer libraries' versions, read from directory names because importlib.metadata loads slowly."""
    directories = {Path(spec.origin).parents[1] for spec in map(find_spec, _LIBRARIES) if spec and spec.origin}
    names = {
        name.lower().rpartition(".")[0] for directory in directories for name in os.listdir(directory) if "-" in name
    }
    installed = sorted(name for name in names if name.partition("-")[0] in _LIBRARIES)
    return " ".join([*installed, f"unicode-{unicodedata.unidata_version}"])


def has_tokenizer_changed(home: Path, configured: TokenizerConfig) -> bool:
    return _hash_tokenizer_config(configured) != (_read_stamp(home)[0] or _hash_tokenizer_config(TokenizerConfig()))


def has_library_version_changed(home: Path, model_versions: str | None) -> bool:
    return model_versions != get_library_versions() and _read_stamp(home)[1] != get_library_versions()


def record_tokenizer(home: Path, configured: TokenizerConfig | None) -> None:
    """Write the stamp file. If `configured` is None, update only the library versions."""
    recorded = _read_stamp(home)
    current = _hash_tokenizer_config(configured) if configured else recorded[0], get_library_versions()
    if current != recorded:
        with translate_os_errors("write", home / _STAMP_FILE_NAME), write_atomically(home / _STAMP_FILE_NAME) as file:
            file.write(" ".join(current).encode())


def _read_stamp(home: Path) -> tuple[str, str]:
    path = home / _STAMP_FILE_NAME
    with translate_os_errors("read", path):
        return (path.read_text("ascii", "replace") if path.exists() else "").partition(" ")[::2]


def _hash_tokenizer_config(configured: TokenizerConfig) -> str:
    return xxh3_64_hexdigest("\n".join(configured).encode())


_clean_dictionary_cached = lru_cache(maxsize=1)(normalize_dictionary)
