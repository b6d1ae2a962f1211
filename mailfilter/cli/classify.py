"""The `classify` command: prints one line per message, as text or JSON."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from mailfilter.cli.options import (
    CLASSIFICATION_SETTINGS,
    add_user_argument,
    configure_command,
    get_setting_flags,
    load_command_settings,
)
from mailfilter.cli.terminal import escape_unprintable, format_verdict, warn
from mailfilter.cli.train import PATH_HELP, reject_repeated_stdin

if TYPE_CHECKING:
    from mailfilter.app.classified_message import ClassifiedMessage


def define_classify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help=PATH_HELP)
    add_user_argument(parser, "the recipient whose preferences apply")
    parser.add_argument("--json", action="store_true", help="print JSON Lines with source, score, verdict and reason")
    examples = "mailfilter classify ~/Maildir/new", "mailfilter classify --json --scorer bayes inbox.mbox"
    configure_command(parser, _run_classify, *examples, settings=CLASSIFICATION_SETTINGS)


def _run_classify(args: argparse.Namespace) -> None:
    from mailfilter.client.classify import classify_through_daemon
    from mailfilter.concurrency.pool import defer_iteration_error
    from mailfilter.concurrency.progress import ProgressBar
    from mailfilter.training.ingest.tasks import create_tasks

    reject_repeated_stdin(args, args.paths)
    settings = load_command_settings(args)
    format_line = _format_json_line if args.json else _format_text_line
    with (
        ProgressBar("scoring", enabled=not sys.stdout.isatty()) as progress,
        defer_iteration_error(create_tasks(args.paths, settings, progress)) as tasks,
    ):
        results, local_tasks = classify_through_daemon(settings, get_setting_flags(args), args.user, tasks)
        sys.stdout.writelines(map(format_line, results))
        if local_tasks:
            from mailfilter.app.classify import classify_tasks

            sys.stdout.writelines(classify_tasks(settings, local_tasks, args.user, format_line, progress, warn))


def _format_json_line(result: ClassifiedMessage) -> str:
    list_field = f', "list": "{result.matched_list}"' if result.matched_list else ""
    rules_field = f', "rules": {json.dumps(result.rules)}' if result.rules else ""
    verdict_fields = f'"score": {result.score!r}, "verdict": "{result.verdict}", "reason": "{result.reason}"'
    return f'{{"source": {json.dumps(result.source)}, {verdict_fields}{list_field}{rules_field}}}\n'


def _format_text_line(result: ClassifiedMessage) -> str:
    from mailfilter.message.headers.parsing import parse_subject

    subject = parse_subject(result.raw)
    subject = subject if len(subject) <= 60 else subject[:59] + "…"
    names = ", ".join(filter(None, (result.matched_list, *result.rules)))
    list_suffix = f"  ({names})" if names else ""
    description = escape_unprintable(f"{result.source}  {subject}").rstrip()
    return f"{format_verdict(result.verdict, 6)} {result.score:6.1f}  {description}{list_suffix}\n"
