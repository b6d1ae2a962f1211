"""Times each web page on a large history and quarantine, and a digest for many users.

    python -m benchmarks.web [--rows 1000000] [--people 10000] [--postgres]

The mail is synthetic. The pages' baseline is `grep` on a log with a line for each row. The digest's is smtplib sending
one prebuilt digest to as many users, through the same next hop on loopback, which discards it.
Needs the `test` group, and about 1.5 GB in TMPDIR.
"""

import argparse
import os
import smtplib
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import batched
from urllib.parse import urlencode

from benchmarks.search import BATCH_SIZE, generate_history_entries, measure_min_seconds
from mailfilter.cli.terminal import print_table
from mailfilter.store.db.database import open_database
from mailfilter.store.history import History
from mailfilter.store.quarantine import rows as quarantine_rows
from mailfilter.store.quarantine.schema import SCHEMA
from tests.support.commands import MAILFILTER
from tests.support.mail import make_sample
from tests.support.next_hop import NextHop
from tests.support.postgres import Postgres
from tests.web.site import serve_site

QUARANTINED_PER_USER = 5
USER_ADDRESS = "person7@example.org"


def fill_history_and_quarantine(settings, rows, user_count, log):
    with open(log, "w") as lines:
        for batch in batched(generate_history_entries(rows), BATCH_SIZE, strict=False):
            History(settings).add(batch)
            lines.writelines(f"{entry}\n" for entry in batch)
    raw = make_sample(0, spam=True)
    with open_database(settings, SCHEMA, create=True, timeout=60) as database, database.begin_write():
        for number, entry in enumerate(generate_history_entries(QUARANTINED_PER_USER * user_count)):
            envelope = entry.sender, [b"person%d@example.org" % (number % user_count)]
            details = (
                entry.subject,
                abs(entry.score) + 5,
                len(raw),
                0.0,
                entry.from_address,
                entry.from_name,
                "model",
                (),
            )
            message = quarantine_rows.QuarantinedMessage(os.urandom(6).hex(), entry.time, *envelope, *details)
            quarantine_rows.insert_message(database, message, raw)
        quarantine_rows.set_totals(
            database, QUARANTINED_PER_USER * user_count, QUARANTINED_PER_USER * user_count * len(raw), 0
        )


def measure_page_times(site):
    def fetch(client, path):
        assert client.get(path).status == 200

    admin, user = site.sign_in(), site.sign_in(USER_ADDRESS)
    [id, *_] = user.get("/held").ids
    pages = {
        "Overview": "/admin",
        "History": "/admin/history",
        "History: a common word": "/admin/history?" + urlencode({"subject": "发票"}),
        "History: a rare word": "/admin/history?" + urlencode({"subject": "报价单"}),
        "History: a rare From": "/admin/history?sender=@supplier.example",
        "Quarantine": "/admin/quarantine",
        "Quarantine: a rare From": "/admin/quarantine?sender=@supplier.example",
        "A quarantined message, explained": f"/admin/quarantine/{id}",
        "A user's list": "/held",
        "A user's message": f"/held/{id}",
    }
    for name, path in pages.items():
        yield name, measure_min_seconds(partial(fetch, admin if path.startswith("/admin") else user, path), 3)


def measure_digest_times(user_count):
    def send_with_smtplib():
        with smtplib.SMTP("127.0.0.1", hop.port, "localhost") as client:
            for _ in range(user_count):
                client.sendmail("", USER_ADDRESS, hop.messages[0].raw)

    with NextHop() as hop:
        command = [MAILFILTER, "digest", "--relay", hop.address, "--local-domains", "example.org", "--web", "[::1]:1"]
        ours = measure_min_seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))
        assert len(hop.messages) == user_count
        return ours, measure_min_seconds(send_with_smtplib)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--people", type=int, default=10_000)
    parser.add_argument("--postgres", action="store_true")
    args = parser.parse_args()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(MAILFILTER_HOME=f"{scratch}/home", MAILFILTER_DATABASE="")
        if args.postgres:
            server = Postgres()
            stack.callback(server.remove)
            os.environ["MAILFILTER_DATABASE"] = server.create_database()
        site = stack.enter_context(serve_site())
        fill_history_and_quarantine(site.settings, args.rows, args.people, f"{scratch}/log")
        search = ["grep", "-i", "@supplier.example", f"{scratch}/log"]
        grep = measure_min_seconds(partial(subprocess.run, search, check=True, capture_output=True), 3)
        timed = [(name, ours, grep) for name, ours in measure_page_times(site)]
        timed.append((f"A digest for {args.people:,} users", *measure_digest_times(args.people)))
    rows = [(name, f"{ours:.3f}", f"{peer:.3f}", f"{ours / peer:.2f}") for name, ours, peer in timed]
    print_table(("Work", "Seconds", "The peer's", "Ratio"), rows, "<>>>")


if __name__ == "__main__":
    main()
