"""Times the searches and reports on a large history and quarantine, and the migration of release 1.0.0's tables.

    python -m benchmarks.search [--rows 1000000] [--ledger 250000] [--postgres]

The mail is synthetic. The baseline is `grep` on a log with a line for each row, which is the usual alternative.
`--postgres` starts a private PostgreSQL on loopback, and needs the `test` group. A million rows take about 3 GB in
TMPDIR.
"""

import argparse
import random
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import batched
from pathlib import Path

from mailfilter.app.history import build_query, search_history
from mailfilter.app.quarantine import (
    delete_quarantined,
    list_unnotified_messages,
    search_quarantine,
    search_user_quarantine,
)
from mailfilter.app.report import build_report
from mailfilter.cli.terminal import print_table
from mailfilter.config.loading import load_settings
from mailfilter.store.db.database import Schema, open_database
from mailfilter.store.history import History, HistoryEntry
from mailfilter.store.ledger import queries as ledger
from mailfilter.store.quarantine import schema as quarantine_schema
from mailfilter.store.quarantine.queries import Quarantine
from tests.support.postgres import Postgres

USER_COUNT = 10_000
BATCH_SIZE = 20_000
HISTORY_DAYS = 29
SUBJECT_WORDS = "invoice order meeting offer account parcel report 发票 会议 优惠 合同 通知 工资 订单".split()
SEARCHES = {
    "the first page": {},
    "a common word": {"subject": "发票"},
    "a rare word": {"subject": "报价单"},
    "a rare From": {"senders": ["@supplier.example"]},
    "one recipient": {"recipients": ["person77@site17.example"]},
}


def generate_history_entries(rows):
    """Yield entries, oldest first. Only the oldest has the rare word and sender, so those searches scan every row."""
    rng, now = random.Random(1), time.time()
    for number in range(rows):
        user, score = rng.randrange(USER_COUNT), rng.uniform(-20, 20)
        domain = f"shop{rng.randrange(5000)}.example" if number else "supplier.example"
        yield HistoryEntry(
            now - HISTORY_DAYS * 86400 * (1 - number / rows),
            b"bounce-%d@mailer.example" % number,
            [b"person%d@site%d.example" % (user, user % 20)],
            f"news@{domain}",
            "The Shop",
            " ".join(rng.sample(SUBJECT_WORDS, 5)) if number else "一月的报价单",
            score,
            "spam" if score >= 5 else "ham",
            "model",
            ["links_home"],
            "tag",
            "250 2.0.0 Ok: queued as 4F2B81C0A7",
        )


def open_version_1_database(settings, schema):
    return open_database(settings, Schema(schema.name, 1, schema.get_tables(1)), create=True, timeout=60)


def fill_history_and_quarantine(settings, rows, log):
    entries, mail, _ = quarantine_schema.SCHEMA.get_tables(1)
    with open_version_1_database(settings, quarantine_schema.SCHEMA) as database, open(log, "w") as lines:
        for batch in batched(generate_history_entries(rows), BATCH_SIZE, strict=False):
            History(settings).add(batch)
            lines.writelines(f"{entry}\n" for entry in batch)
            entries_by_id = {random.randbytes(6).hex(): entry for entry in batch}
            database.execute_many(
                entries.insert_sql,
                [
                    (id, e.time, e.sender, e.recipients[0], e.subject, e.score, 100, 0.0)
                    for id, e in entries_by_id.items()
                ],
            )
            database.execute_many(
                mail.insert_sql, [(id, f"From: {e.from_address}\n\ntext".encode()) for id, e in entries_by_id.items()]
            )


def fill_ledger(settings, rows):
    """Insert `rows` examples with 1 KB excerpts, of which one in fifty is a correction."""
    now, messages = time.time(), ledger.SCHEMA.get_tables(1)[0]
    with open_version_1_database(settings, ledger.SCHEMA) as database:
        for numbers in batched(range(1, rows + 1), BATCH_SIZE, strict=False):
            labels = [(n, 1, n % 2, int(n % 10 == 0), int(n % 50 == 0), now - 100 * (rows - n)) for n in numbers]
            examples = [(random.randbytes(16), *label, b"/mail/INBOX", 1.0, random.randbytes(1000)) for label in labels]
            database.execute_many(messages.insert_sql, examples)


def mark_all_notified(settings):
    with Quarantine(settings).begin_batch() as quarantine:
        for address in quarantine.list_unnotified_recipients():
            quarantine.set_notified(address, [message.id for message in list_unnotified_messages(quarantine, address)])


def measure_min_seconds(work, times=1):
    durations = []
    for _ in range(times):
        began = time.perf_counter()
        work()
        durations.append(time.perf_counter() - began)
    return min(durations)


def measure_operations(settings):
    for schema in (ledger.SCHEMA, quarantine_schema.SCHEMA):
        opening = partial(open_database, settings, schema, create=True, timeout=60)
        yield f"Migrating the {schema.name}", measure_min_seconds(lambda opening=opening: opening().close())
    for store_name, search in (("History", search_history), ("Quarantine", search_quarantine)):
        for name, criteria in SEARCHES.items():
            yield f"{store_name}: {name}", measure_min_seconds(partial(search, settings, build_query(**criteria)), 3)
    yield (
        "A user's quarantine",
        measure_min_seconds(partial(search_user_quarantine, settings, "person77@site17.example", build_query()), 3),
    )
    yield "Report of a week", measure_min_seconds(partial(build_report, settings), 3)
    yield "Report of a month", measure_min_seconds(partial(build_report, settings, time.time() - 30 * 86400), 3)
    ids = [message.id for message in search_quarantine(settings, build_query()).items]
    yield f"Deleting {len(ids)}", measure_min_seconds(partial(delete_quarantined, settings, ids))
    yield "Listing and marking every user's digest", measure_min_seconds(partial(mark_all_notified, settings))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--ledger", type=int, default=250_000)
    parser.add_argument("--postgres", action="store_true")
    args = parser.parse_args()
    with ExitStack() as stack:
        scratch, url = Path(stack.enter_context(tempfile.TemporaryDirectory())), ""
        if args.postgres:
            server = Postgres()
            stack.callback(server.remove)
            url = server.create_database()
        settings, log = load_settings(scratch / "home", {"database": url}, environ={}), scratch / "log"
        fill_history_and_quarantine(settings, args.rows, log)
        fill_ledger(settings, args.ledger)
        grep = measure_min_seconds(
            partial(subprocess.run, ["grep", "-ci", "@supplier.example", log], capture_output=True), 3
        )
        timed = [("grep -i", grep), *measure_operations(settings)]
        print_table(
            ("Work", "Seconds", "To grep"), [(work, f"{s:.3f}", f"{s / grep:.2f}x") for work, s in timed], "<>>"
        )


if __name__ == "__main__":
    main()
