"""Loads the settings. Flags override environment variables, which override config.toml.

Invalid input raises a one-line ConfigError that names the source, the key and the allowed values.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mailfilter import __version__
from mailfilter.config.home import get_default_home
from mailfilter.config.settings import SETTING_FIELDS, Settings
from mailfilter.config.values import Address, describe_unknown_name
from mailfilter.errors import ConfigError

if TYPE_CHECKING:
    from mailfilter.config.rules import Rule

FILE_NAME = "config.toml"


class SettingValue(NamedTuple):
    value: Any
    source: str


def load_settings(
    home: str | os.PathLike[str] | None = None,
    flags: Mapping[str, object] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    home_directory = Path(os.path.expanduser(home or get_default_home())).absolute()
    setting_values = collect_setting_values(home_directory, flags or {}, environ)
    return replace(Settings(home_directory), **{name: setting.value for name, setting in setting_values.items()})


def collect_setting_values(
    home: Path, flags: Mapping[str, object], environ: Mapping[str, str]
) -> dict[str, SettingValue]:
    """Return the value and source of each setting that is set in config.toml, `environ` or `flags`."""
    file = home / FILE_NAME
    setting_values = {name: _parse_setting(name, value, str(file), home) for name, value in _read_file_entries(file)}
    for name in SETTING_FIELDS:
        variable = f"MAILFILTER_{name.upper()}"
        if environ.get(variable):
            setting_values[name] = _parse_setting(name, environ[variable], variable, Path())
    for name, value in flags.items():
        setting_values[name] = _parse_setting(name, value, "--" + name.replace("_", "-"), Path())
    return setting_values


@lru_cache(maxsize=1)  # one `classify` command makes many requests, and the lists may be long
def compute_settings_digest(settings: Settings) -> str:
    """Return a hash of the release and all values, by which two processes confirm that they would score alike."""
    from xxhash import xxh3_128_hexdigest

    values = [getattr(settings, field.name) for field in fields(settings)]
    return xxh3_128_hexdigest(ascii([__version__, *values]).encode())


def load_rules(file: Path) -> tuple[Rule, ...]:
    """Return the rules in `file`, which has the syntax of config.toml. Its settings are ignored."""
    if not file.is_file():
        raise ConfigError(f"{file} is not a file")
    tables = dict(_read_file_entries(file)).get("rules", [])
    rules: tuple[Rule, ...] = _parse_setting("rules", tables, str(file), file.parent).value
    return rules


def check_unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """Return a warning for each unknown MAILFILTER_* variable. It is not an error: another program may use it."""
    known_variables = {f"MAILFILTER_{name.upper()}" for name in (*SETTING_FIELDS, "home", "imap_password")}
    unknown_variables = (
        name for name in sorted(environ) if name.startswith("MAILFILTER_") and name not in known_variables
    )
    return [f"the variable {name} names no setting, and is ignored" for name in unknown_variables]


def read_text_file(file: Path) -> str:
    """Decode `file` by its byte-order mark, or else as UTF-8, and normalize its line endings to LF."""
    from webencodings import decode

    try:
        return str(decode(file.read_bytes(), "utf-8", errors="strict")[0]).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}: line {line} is not UTF-8; save the file as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None


def _read_file_entries(file: Path) -> Iterator[tuple[str, object]]:
    if not os.path.lexists(file):
        return
    import tomllib

    try:
        table = tomllib.loads(read_text_file(file))
    except (ValueError, RecursionError) as error:
        hint = (
            "put text with a backslash in 'single quotes'"
            if re.match("Unescaped '.' in a string|Invalid hex value", str(error))
            else 'each line is key = value, with text in "straight quotes"'
        )
        raise ConfigError(f"{file}: {error}; {hint}") from None
    for key, value in table.items():
        if isinstance(value, dict) and key != "rules":
            raise ConfigError(f"{file}: [{key}]: there are no sections; put each key = value at the top level")
        name = key.replace("-", "_")
        if name != key and name in table:
            raise ConfigError(f"{file}: {key} and {name} are the same key; keep one")
        yield name, value


def _parse_setting(name: str, value: object, source: str, base_directory: Path) -> SettingValue:
    if name == "rules":
        from mailfilter.config.rules import parse_rules

        return SettingValue(parse_rules(value, source, SETTING_FIELDS), source)
    if name not in SETTING_FIELDS:
        raise ConfigError(f"{source}: {describe_unknown_name('key', name, [*SETTING_FIELDS, 'rules'])}")
    metadata = SETTING_FIELDS[name].metadata
    try:
        parsed = metadata["value_type"].parse(value)
    except ValueError, OverflowError:
        # A URL under the wrong key may also contain a password.
        value_suffix = "" if metadata["secret"] or re.search("://.*(@|password)", repr(value)) else f", not {value!r}"
        raise ConfigError(f"{source}: {name} must be {metadata['value_type'].description}{value_suffix}") from None
    # Paths in config.toml are relative to the home, so they do not depend on the working directory.
    if isinstance(parsed, Path):
        parsed = (base_directory / parsed).absolute()
    elif isinstance(parsed, Address) and parsed.path:
        parsed = parsed._replace(path=str((base_directory / parsed.path).absolute()))
    return SettingValue(parsed, source)
