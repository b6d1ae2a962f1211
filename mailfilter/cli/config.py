"""The `config check`, `config show` and `completion` commands."""

import argparse
import json
import os

from mailfilter.cli.options import configure_command, get_setting_flags, load_command_settings
from mailfilter.cli.terminal import escape_unprintable, print_json, warn


def define_config(parser: argparse.ArgumentParser) -> None:
    from mailfilter.config.settings import SETTING_FIELDS

    parser.add_argument("action", choices=("check", "show"), help="`show` prints every setting in config.toml syntax")
    parser.add_argument("--json", action="store_true", help="show one JSON object")
    configure_command(
        parser, _run_config, "mailfilter config check", "mailfilter config show", settings=" ".join(SETTING_FIELDS)
    )


def define_completion(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    parser.set_defaults(run=_run_completion)
    parser.epilog = "example:\n  mailfilter completion bash > ~/.local/share/bash-completion/completions/mailfilter"


def _run_config(args: argparse.Namespace) -> None:
    (_check_config if args.action == "check" else _show_config)(args)


def _check_config(args: argparse.Namespace) -> None:
    from mailfilter.config.loading import FILE_NAME, check_unknown_variables
    from mailfilter.server.process.validation import validate_daemon_settings
    from mailfilter.store.popular_domains import check_site_list
    from mailfilter.training.tokenizer_settings import load_tokenizer_config

    settings = load_command_settings(args)
    load_tokenizer_config(settings)
    for warning in [*check_unknown_variables(os.environ), *validate_daemon_settings(settings)]:
        warn(warning)
    if problem := check_site_list(settings):
        warn(problem)
    path = settings.home / FILE_NAME
    print(escape_unprintable(f"The settings are valid. {path} {'was read' if path.exists() else 'does not exist'}."))


def _show_config(args: argparse.Namespace) -> None:
    from mailfilter.authentication.blocklists import redact_zone
    from mailfilter.config.loading import collect_setting_values
    from mailfilter.config.rules import format_assignments
    from mailfilter.config.settings import SETTING_FIELDS
    from mailfilter.store.db.database_url import redact_url

    settings = load_command_settings(args)
    configured = collect_setting_values(settings.home, get_setting_flags(args), os.environ)
    values = {name: _to_json_value(getattr(settings, name)) for name in SETTING_FIELDS}
    values["database"] = settings.database and redact_url(settings.database)
    for name in "ip_blocklists", "domain_blocklists":
        values[name] = list(map(redact_zone, getattr(settings, name)))
    tables = [rule.to_table() for rule in settings.rules]
    if args.json:
        print_json({"home": str(settings.home)} | values | ({"rules": tables} if tables else {}))
        return
    print(escape_unprintable(f"# home: {settings.home}"))
    for name, value in values.items():
        line = f"{name} = {json.dumps(value, ensure_ascii=False)}"
        if name in configured:
            print(escape_unprintable(f"{line}  # from {configured[name].source}"))
        else:
            print(f"# {name} is not set" if value in (None, "") else line)
    for table in tables:
        print("\n[[rules]]", *map(escape_unprintable, format_assignments(table)), sep="\n")


def _to_json_value(value: object) -> object:
    if type(value) is tuple:
        return [str(item) for item in value]
    return value if value is None or isinstance(value, int | float) else str(value)


def _run_completion(args: argparse.Namespace) -> None:
    import shtab

    from mailfilter.cli.main import COMMANDS, build_parser

    def add_completions(parser: argparse.ArgumentParser) -> None:
        for action in parser._actions:
            if action.metavar in ("PATH", "FILE"):
                vars(action)["complete"] = shtab.FILE
            elif isinstance(action.metavar, str) and "|" in action.metavar:
                action.choices = action.metavar.split("|")
            for subparser in action.choices.values() if isinstance(action.choices, dict) else ():
                add_completions(subparser)

    parser = build_parser(COMMANDS)
    add_completions(parser)
    print(shtab.complete(parser, args.shell))
