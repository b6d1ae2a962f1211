"""Selects the command, imports only its module, and converts every failure to one error line and an exit status.

A usage error exits 75, never 2, because Postfix's pipe(8) bounces mail on 1 or 2 and defers it on 75.
"""

import gc
import io
import os
import signal
import sys
from collections.abc import Collection
from importlib import import_module

from mailfilter import __version__
from mailfilter.cli.options import CommandParser
from mailfilter.cli.terminal import warn
from mailfilter.errors import MailfilterError, TemporaryError

# name: (module in this package, summary). The module defines `define_NAME(parser)`.
COMMANDS = {
    "init": ("init", "set up this mail server, or this user's delivery rule and cron job"),
    "doctor": ("doctor", "check the whole mail path, and show each problem's remedy"),
    "train": ("train", "learn ham and spam from messages, folders or a whole account"),
    "forget": ("train", "unlearn messages, or undo a training run"),
    "rebuild": ("train", "refit the model from the ledger"),
    "classify": ("classify", "score messages, one per line"),
    "explain": ("explain", "show why a message gets its score"),
    "filter": ("filter", "tag one message, for procmail, maildrop and Sieve"),
    "sort": ("sort", "move new spam to Junk in an IMAP account or a Maildir, and learn from its owner"),
    "serve": ("serve", "run the daemon: SMTP and LMTP proxy, milter and spamd"),
    "rules": ("rules", "try the rules on stored mail"),
    "preferences": ("preferences", "list, add and remove users' sender preferences"),
    "quarantine": ("quarantine", "list, show, release and delete quarantined mail"),
    "history": ("history", "search what the daemon did with each message"),
    "report": ("report", "show what was delivered, caught and corrected"),
    "link": ("link", "print a sign-in link to the web pages"),
    "digest": ("digest", "mail each user a list of their newly quarantined messages"),
    "status": ("status", "show what is learned, and what to do next"),
    "words": ("words", "show words' counts and probabilities"),
    "evaluate": ("evaluate", "measure the error rates on your own mail"),
    "backup": ("backup", "write the ledger, the model and the quarantine to one file"),
    "restore": ("backup", "restore a backup"),
    "config": ("config", "check or show the settings"),
    "completion": ("config", "print a shell's completion script"),
    "demo": ("demo", "train on a sample and filter mail through a real proxy"),
}


def build_parser(command_names: Collection[str], *, omit_other_commands: bool = False) -> CommandParser:
    """Build the parser, with the arguments of `command_names` only. `omit_other_commands` makes this faster."""
    parser = CommandParser(
        prog="mailfilter",
        description="A spam filter for Chinese and English mail.",
        epilog="example:\n  mailfilter train --mailbox ~/Maildir\n  mailfilter classify message.eml",
    )
    parser.add_argument("--version", action="version", version=f"mailfilter {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in command_names if omit_other_commands else COMMANDS:
        module_name, summary = COMMANDS[name]
        subparser = subparsers.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if name in command_names:
            getattr(import_module(f"mailfilter.cli.{module_name}"), f"define_{name}")(subparser)
    return parser


def run_cli() -> int:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed; /dev/null would reuse its descriptor and discard `filter`'s mail
            setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] or ["--help"]
    status = _run_with_error_handling(arguments)
    gc.freeze()  # skips the final garbage collection at exit
    return os.EX_TEMPFAIL if status and arguments[0] == "filter" else status


def _dispatch_command(arguments: list[str]) -> int:
    parser = build_parser(arguments[:1], omit_other_commands=arguments[0] in COMMANDS)
    try:
        if arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version"):
            parser.error("the command comes first, and its flags after it")
        args = parser.parse_args(arguments)
        return int(args.run(args) or 0)
    except SystemExit as exit_request:  # raised by argparse, whose output the caller must still flush
        return int(exit_request.code or 0)


def _run_with_error_handling(arguments: list[str]) -> int:
    try:
        status = _dispatch_command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        warn("interrupted")
        return 128 + signal.SIGINT
    except MailfilterError as error:
        warn(str(error))
        return os.EX_TEMPFAIL if isinstance(error, TemporaryError) else 1
    except OSError as error:
        warn(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        _discard_output()
        return 1
    return status


def _discard_output() -> None:
    """Keep the interpreter from failing again when it flushes standard output at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
