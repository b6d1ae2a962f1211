"""The `sort` command: moves accounts' new spam to Junk, once or continuously, and prints each move."""

import argparse
import os
import sys
from functools import partial
from typing import TYPE_CHECKING

from mailfilter.cli.options import (
    CLASSIFICATION_SETTINGS,
    DNS_FLAG_SETTINGS,
    add_user_argument,
    configure_command,
    load_command_settings,
    parse_time_argument,
)
from mailfilter.cli.terminal import escape_unprintable, print_json, warn
from mailfilter.errors import MailfilterError, TemporaryError

if TYPE_CHECKING:
    from mailfilter.app.sort_run import DetectedSpam, SortSummary


def define_sort(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("accounts", nargs="+", metavar="ACCOUNT", help="imaps://USER@HOST, or a Maildir")
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument("--dry-run", action="store_true", help="show what would move, and change nothing")
    mode_group.add_argument("--watch", action="store_true", help="keep running, and sort mail as it arrives")
    parser.add_argument(
        "--since", type=parse_time_argument, metavar="WHEN", help="sort mail since this age or date (default: 7d)"
    )
    parser.add_argument("--include-read", action="store_true", help="sort mail that has been read, too")
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="PATTERN", help="a folder not to learn from; may be repeated"
    )
    add_user_argument(parser, "the account's owner, if different from its login")
    parser.add_argument("--json", action="store_true", help="print JSON Lines: one for each spam, then a summary")
    configure_command(
        parser,
        _run_sort,
        "mailfilter sort imaps://me@example.org@imap.example.org --dry-run",
        "mailfilter sort ~/Maildir --watch",
        settings=CLASSIFICATION_SETTINGS + DNS_FLAG_SETTINGS,
    )


def _run_sort(args: argparse.Namespace) -> int:
    """Return 1 if any account failed permanently, and otherwise 75 if any failed temporarily."""
    from mailfilter.app.classify import create_synced_filter
    from mailfilter.app.sort import create_sorters
    from mailfilter.app.sort_run import SortCallbacks, SortOptions
    from mailfilter.app.sort_schedule import run_tasks

    engine = create_synced_filter(load_command_settings(args), warn)
    options = SortOptions(args.user, args.since, args.include_read, args.exclude, args.dry_run)
    sorters = create_sorters(engine, args.accounts, options, SortCallbacks(partial(_show_spam, args), warn, warn))
    reported_indices: set[int] = set()
    statuses = []
    for index, result in run_tasks([sorter.watch() if args.watch else sorter.run_once() for sorter in sorters]):
        if isinstance(result, MailfilterError | OSError):
            warn(f"{result.filename}: {result.strerror}" if isinstance(result, OSError) else str(result))
            statuses.append(os.EX_TEMPFAIL if isinstance(result, TemporaryError) else 1)
            continue
        if index not in reported_indices or result.learned_count or result.classified_count:
            _print_summary(args, sorters[index].account_name, result)
        if index not in reported_indices and not result.is_trained and not args.json:
            remedy = "Read or archive good mail" if result.lacks_ham else "Move spam to Junk"
            print(f"Too little is learned yet to catch most spam. {remedy}, and later runs will learn from it.")
        reported_indices.add(index)
        sys.stdout.flush()
    return min(statuses, default=0)


def _show_spam(args: argparse.Namespace, spam: DetectedSpam) -> None:
    if args.json:
        print_json(_serialize_spam(spam))
    else:
        subject = spam.subject if len(spam.subject) <= 60 else spam.subject[:59] + "…"
        action = "moved" if spam.moved else "would move"
        print(f"{action} {spam.score:6.1f}  {escape_unprintable(f'{spam.source}  {subject}')}")
    sys.stdout.flush()


def _print_summary(args: argparse.Namespace, account_name: str, summary: SortSummary) -> None:
    if args.json:
        print_json({"account": account_name, **_serialize_summary(summary)})
        return
    if len(args.accounts) > 1:
        print(f"{escape_unprintable(account_name)}: ", end="")
    if args.dry_run:
        print(
            f"Dry run: {summary.classified_count} classified, and {summary.spam_count} would move to Junk. "
            "Nothing was changed."
        )
    else:
        shadow_note = (
            f" ({summary.spam_count} would move, but `shadow` is set)"
            if summary.spam_count > summary.moved_count
            else ""
        )
        print(
            f"{summary.learned_count} learned, {summary.classified_count} classified, "
            f"{summary.moved_count} moved to Junk{shadow_note}"
        )


def _serialize_spam(spam: DetectedSpam) -> dict[str, object]:
    return {
        "source": spam.source,
        "subject": spam.subject,
        "score": spam.score,
        "reason": spam.reason,
        "moved": spam.moved,
    }


def _serialize_summary(summary: SortSummary) -> dict[str, object]:
    return {
        "learned": summary.learned_count,
        "judged": summary.classified_count,
        "spam": summary.spam_count,
        "moved": summary.moved_count,
        "trained": summary.is_trained,
    }
