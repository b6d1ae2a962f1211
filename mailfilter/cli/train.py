"""The `train`, `forget` and `rebuild` commands."""

import argparse
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mailfilter.cli.options import add_user_argument, configure_command, load_command_settings, parse_time_argument
from mailfilter.cli.terminal import escape_unprintable, print_json, print_table, warn
from mailfilter.client.train import COUNTS_TEMPLATE

if TYPE_CHECKING:
    from mailfilter.app.train import TrainingSummary
    from mailfilter.config.settings import Settings

_TRAINING_SETTINGS = "database segmenter dictionary"
_SOURCE_SETTINGS = "subject_prefix imap_password_file imap_ca_file"
PATH_HELP = "a message, a directory of messages, a Maildir, an mbox, an imaps:// folder, or - for standard input"
_COUNT_KEYS = ("new", "known", "relabelled", "skipped", "left")
_STRENGTH_COUNTS_TEMPLATE = (
    "Labels: {stated} explicit, {done} implicit (moved, answered, flagged or filed), {left} weak (not moved)"
)
_EXCLUSION_DESCRIPTIONS = {
    "unread": "skipped as unread, which implies no label",
    "doubtful": "excluded as doubtful: no user action, and the score does not support the folder's label",
    "withdrawn": "withdrawn: learned earlier, and since found unread or in another folder",
    "awaiting": "unconfirmed: applied to the labeler, and to everyone once a second user or the admin agrees",
}


def add_labeled_path_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, help_text in (("--ham", f"legitimate mail: {PATH_HELP}"), ("--spam", "spam, in the same forms")):
        parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="PATH", help=help_text)


def reject_repeated_stdin(args: argparse.Namespace, paths: list[str]) -> None:
    if paths.count("-") > 1:
        args.usage_error("standard input can be given only once")


def define_train(parser: argparse.ArgumentParser) -> None:
    add_labeled_path_arguments(parser)
    parser.add_argument(
        "--mailbox",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="a whole account, labeled by its folders: a Maildir, a tree of mboxes, a Takeout mbox, or imaps://",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="exclude a folder or an account of --mailbox; * and ? are wildcards, and the flag may be repeated",
    )
    add_user_argument(parser, "the labeler; by default the account's owner under --mailbox, and otherwise the admin")
    parser.add_argument("--dry-run", action="store_true", help="show each folder's label and size, and learn nothing")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_argument("--quiet", action="store_true", help="print only warnings and errors, as for cron")
    parser.add_argument("--details", action="store_true", help="with --json, add label strengths and exclusion counts")
    configure_command(
        parser,
        _run_train,
        "mailfilter train --mailbox ~/Maildir --dry-run",
        "mailfilter train --ham ~/mail/archive --spam ~/mail/junk",
        "mailfilter train --spam - < missed.eml",
        settings=f"{_TRAINING_SETTINGS} {_SOURCE_SETTINGS} ledger_limit socket",
    )


def define_forget(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help=PATH_HELP)
    parser.add_argument(
        "--since", type=parse_time_argument, metavar="WHEN", help="undo training since an age such as 2h, or a date"
    )
    parser.add_argument(
        "--source", metavar="PATH", help="undo training from this PATH or below, or from spamd, quarantine or api"
    )
    add_user_argument(parser, "forget only this user's training examples: all of them, if no PATH is given")
    configure_command(
        parser,
        _run_forget,
        "mailfilter forget private.eml",
        "mailfilter forget --since 2h --source ~/mail/junk",
        "mailfilter forget --for alice@example.net",
        settings=f"{_TRAINING_SETTINGS} {_SOURCE_SETTINGS}",
    )


def define_rebuild(parser: argparse.ArgumentParser) -> None:
    configure_command(parser, _run_rebuild, "mailfilter rebuild", settings=_TRAINING_SETTINGS)


def _run_train(args: argparse.Namespace) -> None:
    paths = [*args.ham, *args.spam, *args.mailbox]
    if not paths:
        args.usage_error("give --ham, --spam or --mailbox")
    if args.exclude and not args.mailbox:
        args.usage_error("--exclude requires --mailbox")
    reject_repeated_stdin(args, paths)
    settings = load_command_settings(args)
    if settings.socket and paths == ["-"] and not args.mailbox and not args.dry_run:
        _show_counts(args, _train_via_daemon(settings, args.user, spam=bool(args.spam)))
        return

    from mailfilter.app.train import train
    from mailfilter.concurrency.progress import ProgressBar
    from mailfilter.engine import Filter

    ProgressBar.is_hidden = args.quiet
    engine = Filter(settings=settings)
    summary = train(
        engine,
        warn,
        ham=args.ham,
        spam=args.spam,
        accounts=args.mailbox,
        user=args.user,
        exclude=args.exclude,
        dry_run=args.dry_run,
    )
    if args.dry_run:
        _show_folders(args, summary)
    else:
        _show_summary(args, summary)


def _train_via_daemon(settings: Settings, user: str, *, spam: bool) -> Counter[str]:
    from mailfilter.client.spamc import send_tell_request
    from mailfilter.sources.discovery import read_batches
    from mailfilter.sources.reading import read_entry

    entries = (entry for batch in read_batches("-", settings) for entry in batch.entries)
    return Counter(send_tell_request(str(settings.socket), read_entry(entry), spam, user) for entry in entries)


def _show_counts(args: argparse.Namespace, partial_counts: Mapping[str, object]) -> None:
    counts = {**dict.fromkeys(_COUNT_KEYS, 0), **partial_counts}
    if args.json:
        print_json(counts)
    elif not args.quiet:
        print(COUNTS_TEMPLATE.format(**counts))


def _show_summary(args: argparse.Namespace, summary: TrainingSummary) -> None:
    for folder in summary.contradicted_folders:
        warn(f"{folder.name} in {folder.account}: {folder.label}. Train on it with --ham or --spam, or --exclude it")
    counts: dict[str, object] = {
        "new": summary.new_count,
        "known": summary.known_count,
        "relabelled": summary.relabeled_count,
        "skipped": summary.skipped_count,
        "left": summary.not_learned_count,
    }
    exclusion_counts = {
        "unread": summary.unread_count,
        "doubtful": summary.excluded_count,
        "withdrawn": summary.withdrawn_count,
        "awaiting": summary.unconfirmed_count,
    }
    if args.details:
        contradicted = [{"account": folder.account, "folder": folder.name} for folder in summary.contradicted_folders]
        counts |= exclusion_counts | {"taken": summary.counts_by_strength, "contradicted": contradicted}
    _show_counts(args, counts)
    if args.json or args.quiet:
        return
    if args.mailbox and any(summary.counts_by_strength.values()):  # without --mailbox, all labels are explicit
        print(_STRENGTH_COUNTS_TEMPLATE.format(**summary.counts_by_strength))
    for name, count in exclusion_counts.items():
        if count:
            print(f"{count} {_EXCLUSION_DESCRIPTIONS[name]}")
    for folder in summary.contradicted_folders:
        name = escape_unprintable(folder.name)
        print(f"{folder.message_count} excluded in {name}: the rest of the account contradicts that folder")


def _show_folders(args: argparse.Namespace, summary: TrainingSummary) -> None:
    rows = []
    for account, labeler, name, label, message_count, unlabeled_count in summary.folders:
        if args.json:
            print_json(
                {
                    "account": account,
                    "for": labeler,
                    "folder": name,
                    "label": label,
                    "messages": message_count or 0,
                    "left": unlabeled_count,
                }
            )
        counts = ("", "") if message_count is None else (str(message_count), str(unlabeled_count))
        rows.append((account, labeler or "admin", name, label, *counts))
    if not args.json:
        print_table(("Account", "For", "Folder", "Label", "Messages", "Left unread"), rows, "<<<<>>")
        print("Dry run: nothing was learned.")


def _run_forget(args: argparse.Namespace) -> None:
    selects_run = args.since is not None or args.source is not None
    if selects_run == bool(args.paths or args.user) or args.source == "":
        args.usage_error(
            "give messages to forget, --for to forget a user's training examples, or --since and --source for a run"
        )
    reject_repeated_stdin(args, args.paths)

    from mailfilter.app.forget import forget_paths, forget_run, forget_user
    from mailfilter.engine import Filter

    engine = Filter(settings=load_command_settings(args))
    if args.paths:
        print("{} forgotten, {} not in the ledger".format(*forget_paths(engine, args.paths, warn, args.user)))
    elif args.user:
        print(f"{forget_user(engine, args.user)} forgotten")
    else:
        print(f"{forget_run(engine, args.since or 0.0, args.source or '')} forgotten")


def _run_rebuild(args: argparse.Namespace) -> None:
    from mailfilter.app.rebuild import rebuild_model
    from mailfilter.engine import Filter

    metadata = rebuild_model(Filter(settings=load_command_settings(args)))
    print(f"Refitted from {metadata.ham_count} ham and {metadata.spam_count} spam")
