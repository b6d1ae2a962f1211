"""Shared parts of the command parsers: settings as flags, examples in the help text, and usage errors."""

import argparse
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from mailfilter.cli.terminal import escape_unprintable
from mailfilter.config.sockets import DNS_SETTINGS
from mailfilter.errors import ConfigError, MailfilterError

if TYPE_CHECKING:
    from pathlib import Path

    from mailfilter.config.settings import Settings

CLASSIFICATION_SETTINGS = """
    scorer threshold database segmenter dictionary subject_prefix imap_password_file imap_ca_file imap_token_command
    local_domains allow_senders block_senders allow_recipients block_recipients allow_networks authserv_id trust_results
    protected_names
"""
DNS_FLAG_SETTINGS = " " + " ".join(DNS_SETTINGS)


class CommandParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        # argparse echoes the arguments, and a URL among them may contain a password.
        message = re.sub(r"(?i)(://[^\s:]*:).*(?=@)|(password=)\S*", r"\1\2***", message)
        self.exit(os.EX_TEMPFAIL, f"{self.prog}: {escape_unprintable(message)}; see `{self.prog} --help`\n")


def configure_command(
    parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], int | None], *examples: str, settings: str = ""
) -> None:
    """Add the handler `run`, the `examples`, `--home`, and a flag for each space-separated name in `settings`."""
    from mailfilter.config.settings import SETTING_FIELDS

    parser.set_defaults(run=run, usage_error=parser.error)
    parser.epilog = "example:\n" + "\n".join(f"  {example}" for example in examples)
    parser.add_argument("--home", metavar="PATH", help="the directory with all state and config.toml (MAILFILTER_HOME)")
    group = parser.add_argument_group("settings (each also a MAILFILTER_* variable and a key in config.toml)")
    for name in settings.split():
        field = SETTING_FIELDS[name]
        boolean_options: dict[str, Any] = {"nargs": "?", "const": "true"} if isinstance(field.default, bool) else {}
        group.add_argument(
            "--" + name.replace("_", "-"),
            dest=f"setting_{name}",
            metavar=field.metadata["value_type"].metavar,
            help=field.metadata["description"],
            **boolean_options,
        )


def add_user_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("--for", dest="user", default="", metavar="ADDRESS", help=help_text)


def get_setting_flags(args: argparse.Namespace) -> dict[str, str]:
    flags = {key: value for key, value in vars(args).items() if key.startswith("setting_") and value is not None}
    return {key.removeprefix("setting_"): value for key, value in flags.items()}


def load_command_settings(args: argparse.Namespace) -> Settings:
    from mailfilter.config.loading import load_settings

    settings = load_settings(args.home, get_setting_flags(args))
    if os.path.isfile(settings.home):
        raise ConfigError(f"{settings.home} is a file; the home is the directory for config.toml and all state")
    return settings


def reject_state_file(settings: Settings, output: Path) -> None:
    """Raise MailfilterError if writing `output` would overwrite a state file in the home."""
    target = output.resolve()
    state_patterns = "*.sqlite", "*.sqlite-*", "model.bin", "people.bin", "quarantine.reserve", "config.toml"
    if target.parent == settings.home.resolve() and any(map(target.match, state_patterns)):
        raise MailfilterError(f"{output} is one of mailfilter's own files; choose another name")


def parse_time_argument(text: str) -> float:
    """Convert `text`, an age (`30d`) or an ISO 8601 date or time, to Unix seconds."""
    from datetime import datetime

    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([smhdw])", text.strip().lower()):
        unit_seconds = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[age[2]]
        return datetime.now().timestamp() - float(age[1]) * unit_seconds
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither an age such as 2h or 30d, nor a time such as 2027-01-31 or 2027-01-31T18:00"
        ) from None
