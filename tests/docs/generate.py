"""Generates the settings reference, the command reference and deploy/config.toml: `python -m tests.docs.generate`.

The sources are the declarations in `mailfilter.config.settings` and the argument parsers. The text of a page above
MARKER is written by hand and preserved. A page without MARKER raises ValueError.
"""

import argparse
import json
import textwrap
from collections.abc import Iterator
from dataclasses import Field
from pathlib import Path

from mailfilter.cli.main import COMMANDS, build_parser
from mailfilter.config.settings import SETTING_FIELDS
from mailfilter.config.values import SIZE, Address

ROOT = Path(__file__).parents[2]
MARKER = "<!-- Generated below by `python -m tests.docs.generate`. -->\n"
MAX_LINE_LENGTH = 120
CONFIG_HEADER = """\
# mailfilter's settings for a mail server: /var/lib/mailfilter/config.toml
#
# To change a setting, remove the # before it. The value shown is the default or, if there is none, an example.
# Then run `mailfilter config check` and `systemctl reload mailfilter`.
"""


def to_sentence_case(text: str) -> str:
    return text[0].upper() + text[1:]


def format_row(*cells: str) -> str:
    return "|" + "".join(f" {cell.replace('|', r'\|')} |" if cell else " |" for cell in cells)


def format_size(byte_count: int) -> str:
    """Return `byte_count` in the largest binary unit that divides it exactly."""
    for unit, shift in (("GB", 30), ("MB", 20), ("KB", 10)):
        if byte_count % (1 << shift) == 0:
            return f"{byte_count >> shift}{unit}"
    return str(byte_count)


def get_default(setting: Field) -> str | float | None:
    """Return the default of `setting` as a TOML value, or None if it is unset by default."""
    default = setting.default
    if default in (None, "", ()):
        return None
    if setting.metadata["value_type"] is SIZE:
        return format_size(default)
    if isinstance(default, float) and default.is_integer():
        return int(default)
    return str(default) if isinstance(default, Address) else default


def describe_setting(setting: Field) -> str:
    """Return the description of `setting`, followed by its choices and its note."""
    description = to_sentence_case(setting.metadata["description"])
    *choices, last_choice = setting.metadata["value_type"].metavar.split("|")
    if choices and not isinstance(setting.default, bool):
        description += f": {', '.join(f'`{choice}`' for choice in choices)} or `{last_choice}`"
    return ". ".join(filter(None, (description, setting.metadata["note"])))


def render_settings_tables() -> str:
    lines = []
    for name, setting in SETTING_FIELDS.items():
        if section := setting.metadata["section"]:
            lines += ["", f"## {section}", "", format_row("Setting", "Default", "Description"), "|---|---|---|"]
        default = get_default(setting)
        default_cell = "" if default is None else f"`{json.dumps(default).strip('"')}`"
        lines.append(format_row(f"`{name}`", default_cell, describe_setting(setting)))
    return "\n".join(lines) + "\n"


def render_config_file() -> str:
    """Return deploy/config.toml. The recipes enable a setting with sed, which relies on the form `#name = value`."""
    lines = []
    for name, setting in SETTING_FIELDS.items():
        if section := setting.metadata["section"]:
            lines += ["", f"## {section}"]
        default = get_default(setting)
        value = setting.metadata["example"] if default is None else default
        if value is None:
            raise ValueError(f"the setting {name} needs a default or an example")
        comment = describe_setting(setting) + "."
        lines += ["", *textwrap.wrap(comment, MAX_LINE_LENGTH, initial_indent="# ", subsequent_indent="# ")]
        lines.append(f"{'' if setting.metadata['preset'] else '#'}{name} = {json.dumps(value)}")
    return CONFIG_HEADER + "\n".join(lines) + "\n"


def iter_commands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """Yield the parsers below `parser` that have no subcommands."""
    subparsers = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not subparsers:
        yield parser
    for action in subparsers:
        for subparser in action.choices.values():
            yield from iter_commands(subparser)


def format_argument(action: argparse.Action) -> str:
    """Return the usage of one argument, such as `--ham PATH...` or `[FILE]`."""
    metavar = action.metavar or "|".join(action.choices or [action.dest.upper()])
    value = {0: "", "?": f"[{metavar}]", "*": f"[{metavar}...]", "+": f"{metavar}..."}.get(action.nargs, metavar)
    return f"{'/'.join(action.option_strings)} {value}".strip()


def render_command_table() -> str:
    """Return a row for each command. Settings, `--home` and `--help` are omitted: the page's introduction has them."""
    lines = ["", format_row("Command", "Purpose", "Options"), "|---|---|---|"]
    for parser in iter_commands(build_parser(COMMANDS)):
        actions = [
            action
            for action in parser._actions
            if action.dest not in ("help", "home") and not action.dest.startswith("setting_")
        ]
        positionals = [format_argument(action) for action in actions if not action.option_strings]
        options = [f"`{format_argument(action)}`" for action in actions if action.option_strings]
        usage = " ".join([parser.prog.removeprefix("mailfilter "), *positionals])
        lines.append(format_row(f"`{usage}`", parser.description.removesuffix("."), ", ".join(options)))
    return "\n".join(lines) + "\n"


def render_page(path: str, generated_text: str) -> str:
    introduction, marker, _ = (ROOT / path).read_text().partition(MARKER)
    if not marker:
        raise ValueError(f"{path} lacks the line {MARKER.strip()}")
    return introduction + marker + generated_text


def render_files() -> dict[str, str]:
    """Return the up-to-date text of each generated file, by its path relative to ROOT."""
    return {
        "docs/configuration.md": render_page("docs/configuration.md", render_settings_tables()),
        "docs/commands.md": render_page("docs/commands.md", render_command_table()),
        "deploy/config.toml": render_config_file(),
    }


if __name__ == "__main__":
    for path, text in render_files().items():
        (ROOT / path).write_text(text)
