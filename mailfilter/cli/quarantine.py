"""The `quarantine list`, `show`, `release`, `delete` and `expire` commands.

Given several ids, a command continues after a failure and reports each. It exits 75 if all were temporary, else 1.
"""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from mailfilter.cli.options import configure_command, load_command_settings, parse_time_argument
from mailfilter.cli.search import (
    COMMON_COLUMN_TITLES,
    TIME_ARGUMENT_HELP,
    add_search_arguments,
    format_address,
    format_common_cells,
    format_local_time,
    format_utc_time,
    parse_search_arguments,
    serialize_common_fields,
)
from mailfilter.cli.terminal import escape_unprintable, format_size, print_json, print_table, warn
from mailfilter.config.input_method import normalize_typed_address
from mailfilter.errors import MailfilterError, TemporaryError

if TYPE_CHECKING:
    from mailfilter.app.quarantine import ActionResult

_EXAMPLE_ID = "3f9a1c07b2e4"


def define_quarantine(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"example:\n  mailfilter quarantine list --since 2d\n  mailfilter quarantine release {_EXAMPLE_ID}"
    subparsers = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add_action(
        name: str, summary: str, run: Callable[[argparse.Namespace], int | None], example: str, settings: str = ""
    ) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary.capitalize() + ".")
        configure_command(subparser, run, f"mailfilter quarantine {name} {example}", settings=f"database {settings}")
        return subparser

    add_search_arguments(
        add_action("list", "list quarantined mail, oldest first", _run_list, "--recipient li@example.org --since 2d")
    )

    show_parser = add_action("show", "show a message's envelope, header and text", _run_show, _EXAMPLE_ID)
    show_parser.add_argument("id", type=_normalize_id, metavar="ID")
    show_parser.add_argument("--raw", action="store_true", help="write the message as received, to a file or a pipe")

    release_parser = add_action(
        "release", "deliver quarantined mail, and learn it as ham", _run_release, _EXAMPLE_ID, "relay relay_timeout"
    )
    release_parser.add_argument("--no-learn", action="store_true", help="do not learn it")
    delete_parser = add_action(
        "delete", "delete quarantined mail", _run_delete, f"{_EXAMPLE_ID} --recipient li@example.org"
    )
    for action_parser in (release_parser, delete_parser):
        action_parser.add_argument("ids", nargs="+", type=_normalize_id, metavar="ID")
        action_parser.add_argument(
            "--recipient",
            action="append",
            default=[],
            type=lambda address: os.fsencode(normalize_typed_address(address)),
            metavar="ADDRESS",
            help="act only on this recipient's copy",
        )

    expire_parser = add_action("expire", "delete old mail", _run_expire, "--older-than 14d")
    expire_parser.add_argument(
        "--older-than",
        type=parse_time_argument,
        default="30d",
        metavar="WHEN",
        help=f"{TIME_ARGUMENT_HELP} (default: 30d)",
    )


def _normalize_id(text: str) -> str:
    return text.strip().lower()


def _run_list(args: argparse.Namespace) -> None:
    from mailfilter.app.quarantine import iter_quarantine

    messages = iter_quarantine(load_command_settings(args), parse_search_arguments(args))
    if args.json:
        for message in messages:
            print_json(
                {
                    "id": message.id,
                    "received": format_utc_time(message.received_at),
                    **serialize_common_fields(message),
                    "size": message.size,
                }
            )
    elif rows := [
        (message.id, format_local_time(message.received_at), f"{message.score:.1f}", *format_common_cells(message))
        for message in messages
    ]:
        print_table(("ID", "Received", "Score", *COMMON_COLUMN_TITLES), rows, "<<>")
    else:
        print("No messages.")


def _run_show(args: argparse.Namespace) -> None:
    from mailfilter.app.quarantine import read_quarantined
    from mailfilter.message.display import format_message_lines

    if args.raw and sys.stdout.isatty():
        raise MailfilterError("raw mail may contain terminal escape sequences; send --raw to a file or a pipe")
    message, raw, is_dangerous = read_quarantined(load_command_settings(args), args.id)
    if args.raw:
        sys.stdout.buffer.write(raw)
        return
    received = time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(message.received_at))
    summary_lines = [
        f"Quarantined as {message.id} since {received}, with score {message.score:.1f}, {format_size(message.size)}",
        f"Sender: {format_address(message.sender) or '<>'}",
        f"Recipients: {', '.join(map(format_address, message.recipients))}",
    ]
    if message.reason:
        summary_lines.append(f"Reason: {', '.join([message.reason, *message.signals])}")
    if is_dangerous:
        summary_lines.append("It has a dangerous attachment, so only the admin can release it.")
    for line in (*summary_lines, "", *format_message_lines(raw)):
        print(escape_unprintable(line.expandtabs()))


def _run_release(args: argparse.Namespace) -> int:
    from mailfilter.app.release import release_messages
    from mailfilter.engine import Filter

    engine = Filter(settings=load_command_settings(args))
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # so that the claim and the filter exemption are withdrawn
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    results = release_messages(
        engine,
        args.ids,
        args.recipient,
        learn=not args.no_learn,
        on_result=lambda result: _print_result("Released {} to {}.", result),
    )
    if not args.no_learn and any(result.completed_recipients for result in results):
        # The training examples are stored. If another trainer is running, it or the next command fits them.
        with suppress(MailfilterError):
            engine.sync(patience=0.1, apply_settings=False)
    return _get_exit_status(results)


def _run_delete(args: argparse.Namespace) -> int:
    from mailfilter.app.quarantine import delete_quarantined

    results = delete_quarantined(load_command_settings(args), args.ids, args.recipient)
    for result in results:
        _print_result("Deleted {} for {}.", result)
    return _get_exit_status(results)


def _print_result(success_template: str, result: ActionResult) -> None:
    if result.completed_recipients:
        print(
            escape_unprintable(
                success_template.format(result.id, ", ".join(map(format_address, result.completed_recipients)))
            )
        )
    for problem in filter(None, (result.warning, result.error)):
        warn(str(problem))


def _get_exit_status(results: Iterable[ActionResult]) -> int:
    errors = [result.error for result in results if result.error]
    return min((os.EX_TEMPFAIL if isinstance(error, TemporaryError) else 1 for error in errors), default=0)


def _run_expire(args: argparse.Namespace) -> None:
    from mailfilter.app.quarantine import expire_quarantined

    count, size = expire_quarantined(load_command_settings(args), args.older_than)
    print(f"Expired {count:,} message{'' if count == 1 else 's'}, {format_size(size)}.")
