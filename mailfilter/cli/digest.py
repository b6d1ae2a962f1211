"""The `digest` command. Exits 75 if the next hop deferred a digest, and otherwise 1 if it rejected one."""

import argparse
import os
from typing import TYPE_CHECKING

from mailfilter.cli.options import configure_command, load_command_settings
from mailfilter.cli.terminal import print_table, warn

if TYPE_CHECKING:
    from mailfilter.config.settings import Settings

_NO_DIGESTS_MESSAGE = "Nothing new is quarantined for any address at local_domains."


def define_digest(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show who would get a digest, and send nothing")
    settings = "relay digest_relay relay_timeout web web_url local_domains database"
    configure_command(parser, _run_digest, "mailfilter digest --dry-run", "mailfilter digest", settings=settings)


def _run_digest(args: argparse.Namespace) -> int:
    from mailfilter.app.digest import check_unreachable_recipients

    settings = load_command_settings(args)
    exit_status = (_show_due_digests if args.dry_run else _send_due_digests)(settings)
    if warning := check_unreachable_recipients(settings):
        warn(warning)
    return exit_status


def _show_due_digests(settings: Settings) -> int:
    from mailfilter.app.digest import iter_due_digests

    rows = [
        (digest.address, str(len(digest.messages)), digest.messages[0].subject[:60])
        for digest in iter_due_digests(settings)
    ]
    if rows:
        print_table(("Recipient", "Newly quarantined", "Lowest-scoring subject"), rows, "<>")
    else:
        print(_NO_DIGESTS_MESSAGE)
    return 0


def _send_due_digests(settings: Settings) -> int:
    from mailfilter.app.digest import send_digests
    from mailfilter.engine import Filter
    from mailfilter.web.digest import render_digest

    sent_count = message_count = 0
    failure_codes = []
    for result in send_digests(Filter(settings=settings), render_digest):
        if result.reply.ok:
            sent_count, message_count = sent_count + 1, message_count + result.message_count
        else:
            failure_codes.append(result.reply.code)
            warn(
                f"{settings.digest_relay or settings.relay} did not accept the digest for {result.address} "
                f"({result.reply}); the next run tries again"
            )
    if sent_count:
        print(
            f"Sent {sent_count} digest{'s' * (sent_count != 1)}, "
            f"of {message_count} quarantined message{'s' * (message_count != 1)}."
        )
    elif not failure_codes:
        print(_NO_DIGESTS_MESSAGE)
    return 0 if not failure_codes else os.EX_TEMPFAIL if min(failure_codes) < 500 else 1
