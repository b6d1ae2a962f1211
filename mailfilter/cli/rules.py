"""The `rules test` command: prints the messages that the rules match, and a total for each rule."""

import argparse
from collections import Counter
from typing import TYPE_CHECKING

from mailfilter.cli.options import CLASSIFICATION_SETTINGS, add_user_argument, configure_command, load_command_settings
from mailfilter.cli.terminal import escape_unprintable, format_verdict, print_json, print_table, truncate_text, warn
from mailfilter.cli.train import PATH_HELP, reject_repeated_stdin
from mailfilter.errors import ConfigError

if TYPE_CHECKING:
    from mailfilter.app.rules import RuleTrial
    from mailfilter.config.settings import Settings


def define_rules(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  mailfilter rules test ~/Maildir"
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    summary = "show what each rule matches in stored mail"
    test = commands.add_parser("test", help=summary, description=summary.capitalize() + ".")
    test.add_argument("paths", nargs="+", metavar="PATH", help=PATH_HELP)
    test.add_argument("--rules", metavar="FILE", help="a draft, whose [[rules]] replace those of config.toml")
    add_user_argument(test, "the recipient; by default the recorded one, or else To and Cc")
    test.add_argument("--outgoing", action="store_true", help="treat the mail as sent by its logged-in author")
    test.add_argument("--json", action="store_true", help="print JSON Lines, one for each message that matches")
    examples = "mailfilter rules test ~/Maildir", "mailfilter rules test --rules draft.toml inbox.mbox"
    configure_command(test, _run_test, *examples, settings=CLASSIFICATION_SETTINGS)


def _run_test(args: argparse.Namespace) -> None:
    from mailfilter.app.rules import TrialOptions, try_rules
    from mailfilter.concurrency.progress import ProgressBar

    reject_repeated_stdin(args, args.paths)
    settings = _load_settings(args)
    match_counts, changed_counts, warning_counts, message_count = Counter[str](), Counter[str](), Counter[str](), 0
    with ProgressBar("testing") as progress:
        for trial in try_rules(settings, args.paths, TrialOptions(args.user, args.outgoing), progress, warn):
            message_count += 1
            warning_counts[trial.warning] += 1
            if trial.rule_names:
                match_counts.update(trial.rule_names)
                changed_counts.update(trial.rule_names if trial.verdict != trial.verdict_without_rules else ())
                progress.clear()
                (_print_json_line if args.json else _print_text_line)(trial)
    for warning, count in warning_counts.items():
        if warning:
            warn(f"in {count} of {message_count} messages, {warning}")
    if not args.json:
        rows = [(rule.name, str(match_counts[rule.name]), str(changed_counts[rule.name])) for rule in settings.rules]
        print("\n" * bool(match_counts), end="")
        print_table(("Rule", f"Matches in {message_count}", "Changed verdicts"), rows, "<>>")


def _load_settings(args: argparse.Namespace) -> Settings:
    from dataclasses import replace
    from pathlib import Path

    from mailfilter.config.loading import FILE_NAME, load_rules
    from mailfilter.policy.rule_checks import check_rules

    settings = load_command_settings(args)
    if args.rules:
        settings = replace(settings, rules=load_rules(Path(args.rules)))
    if not settings.rules:
        raise ConfigError(f"{args.rules or settings.home / FILE_NAME} has no [[rules]]")
    for warning in check_rules(settings):
        warn(warning)
    return settings


def _print_json_line(trial: RuleTrial) -> None:
    print_json(
        {"source": trial.source, "subject": trial.subject, "rules": trial.rule_names}
        | {"verdict": trial.verdict, "verdict_without_rules": trial.verdict_without_rules}
    )


def _print_text_line(trial: RuleTrial) -> None:
    verdicts = f"{format_verdict(trial.verdict_without_rules, 6)} -> {format_verdict(trial.verdict, 6)}"
    description = f"{','.join(trial.rule_names)}  {escape_unprintable(trial.source)}"
    print(f"{verdicts}  {description}  {truncate_text(trial.subject, 60)}".rstrip())
