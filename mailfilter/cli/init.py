"""The `init` command. It changes nothing without confirmation, and exits 1 if the user declines."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mailfilter.cli.options import configure_command, get_setting_flags, load_command_settings
from mailfilter.cli.terminal import escape_unprintable
from mailfilter.errors import MailfilterError

if TYPE_CHECKING:
    from mailfilter.setup.journal import Journal
    from mailfilter.setup.plan import Plan

_SERVER_SETTINGS = ("local_domains", "dns_resolver")


def define_init(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--yes", action="store_true", help="do not ask for confirmation")
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and change nothing")
    parser.add_argument("--undo", action="store_true", help="restore what earlier runs changed")
    examples = "mailfilter init", "mailfilter init --yes --dns-resolver 127.0.0.1:53", "mailfilter init --undo"
    configure_command(parser, _run_init, *examples, settings=" ".join(_SERVER_SETTINGS))


def _run_init(args: argparse.Namespace) -> None:
    from mailfilter.config.loading import collect_setting_values
    from mailfilter.setup.journal import Journal
    from mailfilter.setup.server_plan import JOURNAL_PATH, build_server_plan
    from mailfilter.setup.service import SITE_HOME
    from mailfilter.setup.user_plan import JOURNAL_NAME, build_user_plan

    if os.geteuid() == 0:
        if args.home and Path(args.home).resolve() != SITE_HOME.resolve():
            args.usage_error(f"as root, init sets up the server, whose home is {SITE_HOME}")
        journal = Journal(JOURNAL_PATH)
        if args.undo:
            return _run_undo(args, journal)
        values = collect_setting_values(SITE_HOME, get_setting_flags(args), os.environ)
        plan = build_server_plan({name: values[name].value for name in _SERVER_SETTINGS if name in values})
    else:
        if get_setting_flags(args):
            args.usage_error("--local-domains and --dns-resolver are for a server, so run init as root")
        home = load_command_settings(args).home
        journal = Journal(home / JOURNAL_NAME)
        if args.undo:
            return _run_undo(args, journal)
        plan = build_user_plan(home)
    return _apply_plan(args, plan, journal)


def _apply_plan(args: argparse.Namespace, plan: Plan, journal: Journal) -> None:
    from mailfilter.setup.execution import apply_steps

    _print_list("Plan:" if plan.steps else "Nothing to change.", [step.description for step in plan.steps])
    if plan.notes:
        _print_list("Notes:", plan.notes)
    if plan.steps and _confirm_plan(args):
        apply_steps(plan.steps, journal, _print_line)
        print("Next, run `mailfilter train --mailbox PATH` and `mailfilter doctor`.")


def _run_undo(args: argparse.Namespace, journal: Journal) -> None:
    from mailfilter.setup.execution import rollback_steps

    descriptions = [entry.description for entry in reversed(journal.entries)]
    _print_list("To undo:" if descriptions else "Nothing to undo.", descriptions)
    if descriptions and _confirm_plan(args):
        rollback_steps(journal, _print_line)
        print("The home, with the model and the quarantine, and its owner were kept.")


def _confirm_plan(args: argparse.Namespace) -> bool:
    """Return False for --dry-run. Raise MailfilterError if the user declines."""
    if args.dry_run or args.yes:
        return not args.dry_run
    try:
        answer = input("Proceed? [y/N] ")
    except EOFError, UnicodeDecodeError:
        print()
        raise MailfilterError("no answer was read, so nothing was changed; --yes skips the question") from None
    if answer.strip().lower() not in ("y", "yes"):
        raise MailfilterError("nothing was changed")
    return True


def _print_list(heading: str, items: Sequence[str]) -> None:
    print(heading)
    for item in items:
        _print_line(f"  - {item}")


def _print_line(text: str) -> None:
    print(escape_unprintable(text), flush=True)
