"""The `status` command. Problems are reported in its output and do not make it fail."""

import argparse
from typing import TYPE_CHECKING

from mailfilter.cli.options import DNS_FLAG_SETTINGS, configure_command, load_command_settings
from mailfilter.cli.terminal import escape_unprintable, format_size, print_json

if TYPE_CHECKING:
    from mailfilter.app.status import Status


def define_status(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    configure_command(
        parser,
        _run_status,
        "mailfilter status",
        settings="scorer database segmenter dictionary quarantine_limit" + DNS_FLAG_SETTINGS,
    )


def _run_status(args: argparse.Namespace) -> None:
    from mailfilter.app.status import get_status
    from mailfilter.engine import Filter

    status = get_status(Filter(settings=load_command_settings(args)))
    quarantine = status.quarantine
    if args.json:
        print_json(_serialize_status(status))
        return
    lines = {
        "Health": "good" if status.is_healthy else "needs attention; see below",
        "Home": status.home,
        "Database": status.database,
        "Learned": f"{status.ham_count} ham, {status.spam_count} spam"
        + f"; {status.excluded_count} excluded as doubtful" * bool(status.excluded_count),
        "Model": "none yet" if status.model_age is None else f"changed {_format_age(status.model_age)}",
        "False positives": _format_estimate(status.false_positive_rate),
        "False negatives": _format_estimate(status.false_negative_rate, status.min_false_negative_rate),
        "Quarantine": f"{quarantine.message_count} messages, {format_size(quarantine.total_bytes)}"
        if quarantine
        else "cannot be read",
        "Daemon": "running" if status.is_daemon_running else "not running; `mailfilter serve` starts it",
    }
    for name, value in lines.items():
        print(f"{name:16} {escape_unprintable(value)}")
    for advice in status.advice:
        print(f"\n* {escape_unprintable(advice.text)}")


def _format_estimate(rate: float | None, lower_bound: float | None = None) -> str:
    if rate is None and lower_bound is not None:
        return (
            f"no reliable estimate: {lower_bound:.0%} of the spam in Junk, but users also delete or ignore missed spam"
        )
    return "no reliable estimate yet" if rate is None else f"about {rate:.2%} at a score of 5, by the default scorer"


def _format_age(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds:.0f} {unit} ago"
    return "just now"


def _serialize_status(status: Status) -> dict[str, object]:
    quarantine = status.quarantine
    return {
        "ham": status.ham_count,
        "spam": status.spam_count,
        "trained": status.is_trained,
        "revision": status.revision,
        "model_age": status.model_age,
        "ham_lost": status.false_positive_rate,
        "spam_missed": status.false_negative_rate,
        "least_missed": status.min_false_negative_rate,
        "set_aside": status.excluded_count,
        "awaiting": status.unconfirmed_count,
        "quarantine": quarantine
        and {"count": quarantine.message_count, "bytes": quarantine.total_bytes, "full": quarantine.is_full},
        "daemon": status.is_daemon_running,
        "home": status.home,
        "database": status.database,
        "advice": [advice.text for advice in status.advice],
        "healthy": status.is_healthy,
    }
