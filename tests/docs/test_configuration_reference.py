"""Checks docs/configuration.md against the settings, independently of the generator."""

import re
from pathlib import Path

from mailfilter.config.loading import load_settings
from mailfilter.config.settings import SETTING_FIELDS

PAGE = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
ROWS = {
    name: (default, description)
    for name, default, description in re.findall(r"(?m)^\| `(\w+)` \| (.*?) ?\| (.+) \|$", PAGE)
}


def test_settings_are_listed_once_with_description():
    assert re.findall(r"(?m)^\| `(\w+)` \|", PAGE) == list(SETTING_FIELDS)
    for name, setting in SETTING_FIELDS.items():
        assert ROWS[name][1].lower().startswith(setting.metadata["description"].lower())


def test_documented_defaults_parse_to_declared_defaults(home):
    documented_defaults = {name: default.strip("`") for name, (default, _) in ROWS.items() if default}
    settings = load_settings(home, documented_defaults)
    for name, setting in SETTING_FIELDS.items():
        assert getattr(settings, name) == setting.default
        assert name in documented_defaults or setting.default in (None, "", ())


def test_example_config_loads(home):
    home.mkdir()
    (home / "config.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", PAGE)[1])
    assert load_settings(home).spam_action == "quarantine"
