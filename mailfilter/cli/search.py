"""Shared by `history` and `quarantine list`: the search flags, and the common columns and JSON fields."""

import argparse
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mailfilter.cli.options import parse_time_argument
from mailfilter.cli.terminal import truncate_text

if TYPE_CHECKING:
    from mailfilter.store.history import HistoryEntry
    from mailfilter.store.quarantine.rows import QuarantinedMessage
    from mailfilter.store.search import Query

TIME_ARGUMENT_HELP = "an age such as 12h or 30d, or a date"
COMMON_COLUMN_TITLES = ("From", "Recipients", "Subject")


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    for flag, description in (("--sender", "envelope sender or From"), ("--recipient", "recipient")):
        parser.add_argument(
            flag, action="append", default=[], metavar="ADDRESS", help=f"only this {description}, or @DOMAIN"
        )
    parser.add_argument("--subject", action="append", default=[], metavar="WORDS", help="only with all these words")
    parser.add_argument(
        "--since", "--newer-than", type=parse_time_argument, default=-math.inf, metavar="WHEN", help=TIME_ARGUMENT_HELP
    )
    parser.add_argument(
        "--older-than", type=parse_time_argument, default=math.inf, metavar="WHEN", help=TIME_ARGUMENT_HELP
    )
    parser.add_argument("--min-score", type=float, default=-math.inf, metavar="SCORE", help="only this or higher")
    parser.add_argument("--max-score", type=float, default=math.inf, metavar="SCORE", help="only this or lower")


def parse_search_arguments(args: argparse.Namespace) -> Query:
    from mailfilter.app.history import build_query

    return build_query(
        senders=[sender or "<>" for sender in args.sender],
        recipients=[recipient or "<>" for recipient in args.recipient],
        subject=" ".join(args.subject),
        since=args.since,
        before=args.older_than,
        min_score=args.min_score,
        max_score=args.max_score,
    )


def serialize_common_fields(entry: QuarantinedMessage | HistoryEntry) -> dict[str, object]:
    from mailfilter.store.rule_hits import list_rule_names, list_signal_names

    return {
        "sender": format_address(entry.sender),
        "from": entry.from_address,
        "from_name": entry.from_name,
        "recipients": [format_address(recipient) for recipient in entry.recipients],
        "subject": entry.subject,
        "score": entry.score,
        "reason": entry.reason,
        "signals": list_signal_names(entry.signals),
        **({"rules": rule_names} if (rule_names := list_rule_names(entry.signals)) else {}),
    }


def format_common_cells(entry: QuarantinedMessage | HistoryEntry) -> Sequence[str]:
    """Return the cells for COMMON_COLUMN_TITLES. The envelope sender is shown if From is missing."""
    first, *others = entry.recipients or [b""]
    return (
        truncate_text(entry.from_address or format_address(entry.sender) or "<>", 36),
        truncate_text(format_address(first), 36) + (f" +{len(others)}" if others else ""),
        truncate_text(entry.subject, 60),
    )


def format_address(address: bytes) -> str:
    return address.decode(errors="backslashreplace")


def format_utc_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def format_local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
