"""The `report` command: counts of delivered, caught and corrected mail, by day and by domain."""

import argparse
from typing import TYPE_CHECKING

from mailfilter.cli.history import print_entries, serialize_history_entry
from mailfilter.cli.options import configure_command, load_command_settings, parse_time_argument
from mailfilter.cli.search import TIME_ARGUMENT_HELP, format_utc_time
from mailfilter.cli.terminal import print_json, print_table

if TYPE_CHECKING:
    from mailfilter.app.report import OutcomeCounts, Report

_REQUIRED_COLUMNS = ("delivered", "caught", "corrected")


def define_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--since",
        type=parse_time_argument,
        metavar="WHEN",
        help=f"{TIME_ARGUMENT_HELP} (default: today and six days before)",
    )
    configure_command(parser, _run_report, "mailfilter report --since 30d", settings="database")


def _run_report(args: argparse.Namespace) -> None:
    from mailfilter.app.report import build_report

    report = build_report(load_command_settings(args), args.since)
    if args.json:
        print_json(
            {
                "since": format_utc_time(report.since),
                "total": _serialize_counts(report.total),
                "days": [{"day": day.isoformat(), **_serialize_counts(counts)} for day, counts in report.days.items()],
                "domains": [
                    {"domain": domain, **_serialize_counts(counts)} for domain, counts in report.domains.items()
                ],
                "disagreements": [serialize_history_entry(entry) for entry in report.disagreements],
            }
        )
    elif any(report.total):
        _print_tables(report)
    else:
        print("Nothing is recorded for this period. The daemon records the history, unless history_days is 0.")


def _print_tables(report: Report) -> None:
    names = [name for name, count in _serialize_counts(report.total).items() if count or name in _REQUIRED_COLUMNS]
    days = {day.isoformat(): counts for day, counts in report.days.items()} | {"Total": report.total}
    for title, counts_by_label in (("Day", days), ("Domain", report.domains)):
        if counts_by_label:
            rows = [
                (label, *(f"{_serialize_counts(counts)[name]:,}" for name in names))
                for label, counts in counts_by_label.items()
            ]
            print_table((title, *(name.replace("_", " ").capitalize() for name in names)), rows, "<" + ">" * len(names))
            print()
    if report.disagreements:
        print("Where the old filter disagreed, latest first. `mailfilter history --disagreed` has them all.")
        print_entries(report.disagreements)


def _serialize_counts(counts: OutcomeCounts) -> dict[str, int]:
    """Return `counts` by JSON key. Capitalized, the keys are also the column headings."""
    return {
        "delivered": counts.delivered,
        "caught": counts.caught,
        "corrected": counts.corrected,
        "released": counts.released,
        "outgoing": counts.outgoing,
        "failed": counts.failed,
        "only_we_caught": counts.only_we_caught,
        "only_old_caught": counts.only_old_caught,
    }
