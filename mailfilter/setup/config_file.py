"""Changes settings in config.toml, and keeps its comments. Raises ConfigError if the result is invalid."""

import glob
import json
from collections.abc import Mapping
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from mailfilter.config.loading import FILE_NAME, load_settings, read_text_file
from mailfilter.errors import ConfigError
from mailfilter.server.process.validation import validate_daemon_settings
from mailfilter.setup.journal import StepData, replace_content
from mailfilter.setup.plan import Component, Step
from mailfilter.setup.service import reload_daemon


def build_settings_step(home: Path, values: Mapping[str, object]) -> Step:
    path = (home / FILE_NAME).resolve()
    current_values = _read_values(path)
    data = {"home": str(home), "values": values, "previous_values": {name: current_values.get(name) for name in values}}
    assignments = "; ".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())
    return Step(
        SETTINGS, f"Set in {path}: {assignments}", lambda: write_values(path, values), [glob.escape(str(path))], data
    )


def write_values(path: Path, values: Mapping[str, object]) -> None:
    """Set the top-level keys `values`, and remove those that are None. New keys go above the first table."""
    document = _parse_document(path)
    for name, value in values.items():
        key = next((key for key in document if key.replace("-", "_") == name), name)
        if value is None:
            document.pop(key, None)
        else:
            document[key] = value
    replace_content(path, document.as_string().encode())


def _read_values(path: Path) -> dict[str, object]:
    return {key.replace("-", "_"): value for key, value in _parse_document(path).unwrap().items()}


def _parse_document(path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(read_text_file(path) if path.exists() else "")
    except TOMLKitError as error:
        raise ConfigError(f"{path}: {error}") from None


def _check_and_reload(data: StepData) -> None:
    home = Path(data["home"])
    validate_daemon_settings(load_settings(home, environ={}))
    reload_daemon(home)


def _restore_settings(data: StepData) -> None:
    """Revert each setting that still has the value that the step gave it."""
    path = Path(data["home"], FILE_NAME).resolve()
    current_values = _read_values(path)
    names = [name for name, value in data["values"].items() if current_values.get(name) == value]
    if names:
        write_values(path, {name: data["previous_values"][name] for name in names})


SETTINGS = Component("settings", _check_and_reload, _restore_settings)
