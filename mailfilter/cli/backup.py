"""The `backup` and `restore` commands. A backup file is written atomically, and `-` means standard output or input."""

import argparse
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

from mailfilter.cli.options import configure_command, load_command_settings, reject_state_file
from mailfilter.cli.terminal import escape_unprintable, format_size, warn
from mailfilter.errors import MailfilterError


def define_backup(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the file to write, or - for standard output")
    configure_command(parser, _run_backup, "mailfilter backup /var/backups/mailfilter.backup", settings="database")


def define_restore(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file that `backup` wrote, or - for standard input")
    parser.add_argument("--force", action="store_true", help="replace the existing training examples and quarantine")
    configure_command(parser, _run_restore, "mailfilter restore /var/backups/mailfilter.backup", settings="database")


def _run_backup(args: argparse.Namespace) -> None:
    from mailfilter.app.backup import backup_to_file, backup_to_stream

    settings = load_command_settings(args)
    if args.file != "-":
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a named temporary file is removed
        reject_state_file(settings, Path(args.file))
        result = backup_to_file(settings, Path(args.file))
        empty_note = " It is empty, as nothing is learned or quarantined yet." if result.is_empty else ""
        print(escape_unprintable(f"Wrote {args.file}, {format_size(result.size)}.{empty_note}"))
    elif sys.stdout.isatty():
        raise MailfilterError("a backup is binary data; give a file name, or redirect standard output")
    else:
        backup_to_stream(settings, sys.stdout.buffer)


def _run_restore(args: argparse.Namespace) -> None:
    from mailfilter.app.backup import restore_from_file

    settings = load_command_settings(args)
    with nullcontext(sys.stdin.buffer) if args.file == "-" else open(args.file, "rb") as file:
        name = "standard input" if args.file == "-" else args.file
        result = restore_from_file(
            settings,
            file,
            name,
            force=args.force,
            on_file_moved=lambda path: warn(f"a damaged file was kept as {path}"),
        )
    print(
        f"Restored {result.ham_count:,} ham and {result.spam_count:,} spam learned, "
        f"and {result.quarantined_count:,} in the quarantine."
    )
