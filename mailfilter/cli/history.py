"""The `history` command: lists the daemon's verdict and action for each message."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from mailfilter.cli.options import configure_command, load_command_settings
from mailfilter.cli.search import (
    COMMON_COLUMN_TITLES,
    add_search_arguments,
    format_common_cells,
    format_local_time,
    format_utc_time,
    parse_search_arguments,
    serialize_common_fields,
)
from mailfilter.cli.terminal import print_json, print_table

if TYPE_CHECKING:
    from mailfilter.store.history import HistoryEntry

_MAX_TABLE_ROW_COUNT = 200


def define_history(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)
    parser.add_argument("--disagreed", action="store_true", help="only where the old filter differed, under shadow")
    configure_command(
        parser, _run_history, "mailfilter history --sender @supplier.example --since 2d", settings="database"
    )


def _run_history(args: argparse.Namespace) -> None:
    from mailfilter.app.history import iter_history, search_history

    settings, query = load_command_settings(args), parse_search_arguments(args)
    if args.json:
        for entry in iter_history(settings, query, disagreements_only=args.disagreed):
            print_json(serialize_history_entry(entry))
        return
    page = search_history(settings, query, limit=_MAX_TABLE_ROW_COUNT, disagreements_only=args.disagreed)
    if page.items:
        print_entries(reversed(page.items))
    else:
        print("No messages." if settings.history_days else "No messages. history_days is 0, so none are recorded.")
    if page.next_cursor:
        print(f"These are the latest {_MAX_TABLE_ROW_COUNT}. Narrow the search, or use --json for all of them.")


def serialize_history_entry(entry: HistoryEntry) -> dict[str, object]:
    return {
        "time": format_utc_time(entry.time),
        **serialize_common_fields(entry),
        "verdict": entry.verdict,
        "action": entry.action,
        "reply": entry.reply,
        "quarantine_id": entry.quarantine_id or None,
        "outgoing": entry.outgoing,
        "old_verdict": entry.old_verdict or None,
    }


def print_entries(entries: Iterable[HistoryEntry]) -> None:
    from mailfilter.store.rule_hits import list_rule_names

    rows = (
        (
            format_local_time(entry.time),
            f"{entry.score:.1f}",
            " ".join([entry.verdict, *list_rule_names(entry.signals)]),
            "outgoing" if entry.outgoing and entry.action == "tag" else f"{entry.action} {entry.quarantine_id}",
            *format_common_cells(entry),
        )
        for entry in entries
    )
    print_table(("Time", "Score", "Verdict", "Action", *COMMON_COLUMN_TITLES), rows, "<>")
