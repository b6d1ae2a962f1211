"""Checks that the generated files are up to date, and that the command reference is complete."""

import re

import pytest

from mailfilter.cli.main import COMMANDS
from tests.docs.generate import ROOT, render_files


@pytest.mark.parametrize("path", ["docs/configuration.md", "docs/commands.md", "deploy/config.toml"])
def test_generated_file_is_up_to_date(path):
    assert (ROOT / path).read_text() == render_files()[path], f"{path} is stale; run `python -m tests.docs.generate`"


def test_command_reference_lists_all_commands():
    documented_commands = re.findall(r"(?m)^\| `(\w+)", (ROOT / "docs/commands.md").read_text())
    assert list(dict.fromkeys(documented_commands)) == list(COMMANDS)
