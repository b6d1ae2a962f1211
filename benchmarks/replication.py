"""Measures the cost of replicating one correction as the number of hosts grows.

    python -m benchmarks.replication DIRECTORY [--hosts 1 2 5 10 20]

DIRECTORY holds messages named *.ham and *.spam. This starts a private PostgreSQL on loopback, and needs Linux and the
`test` group. Each host is a process with a home of its own, which follows the ledger as the daemon's model sync does.
All share this machine's cores, so delays are longer than on real hosts; CPU times and bytes carry over.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from benchmarks.mail import LabeledMessage, write_by_class
from mailfilter.cli.terminal import print_table
from mailfilter.config.loading import load_settings
from mailfilter.engine import Filter
from mailfilter.server.process.model_sync import SYNC_INTERVAL
from mailfilter.store.quarantine.queries import Quarantine
from tests.support.commands import run_mailfilter
from tests.support.postgres import Postgres

CORRECTION_COUNT = 5
IDLE_SECONDS = 4
QUARANTINED_COUNT = 200
COLUMN_HEADERS = (
    *("Hosts", "Training, CPU ms", "Delta, KB", "Applying, CPU ms a host", "All hosts, CPU ms"),
    *("Last host has it, s", "Idle host, % of a core", "Idle database, % of a core"),
)


def create_filter(home, url):
    return Filter(settings=load_settings(home, {"database": url}, environ={}))


def poll_ledger(home, url, reports):
    """Report each poll of the ledger: whether the model changed, the end time, and the CPU time."""
    engine, parent = create_filter(home, url), os.getppid()
    while os.getppid() == parent:
        began = time.process_time()
        changed = engine.sync()
        reports.put((changed, time.time(), time.process_time() - began))
        time.sleep(SYNC_INTERVAL)


def wait_for_changes(reports, count):
    changes = []
    deadline = time.monotonic() + 120
    while len(changes) < count:
        report = reports.get(timeout=max(0, deadline - time.monotonic()))
        if report[0]:
            changes.append(report)
    return changes


def get_server_cpu_seconds(server):
    """Return the CPU time of PostgreSQL's main process and of its closed connections."""
    ticks = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def measure_replication(server, url, trainer, hosts, reports, corrections):
    before = get_server_cpu_seconds(server)
    time.sleep(IDLE_SECONDS)
    idle_server = (get_server_cpu_seconds(server) - before) / IDLE_SECONDS
    poll_times = [reports.get()[2] for _ in range(reports.qsize())]
    training_times, sizes, applying, delays = [], [], [], []
    for raw in corrections:
        began, began_cpu = time.time(), time.process_time()
        trainer.learn(raw, spam=False)
        training_times.append(time.process_time() - began_cpu)
        applied = wait_for_changes(reports, hosts)
        delays.append(max(ended for _, ended, _ in applied) - began)
        applying.append(mean(cpu for _, _, cpu in applied))
        sizes += server.execute_sql("SELECT size FROM ledger_revisions ORDER BY number DESC LIMIT 1", url)[0]
    return (
        str(hosts),
        f"{1000 * median(training_times):.0f}",
        f"{median(sizes) / 1024:.0f}",
        f"{1000 * median(applying):.0f}",
        f"{1000 * median(applying) * hosts:.0f}",
        f"{median(delays):.2f}",
        f"{100 * mean(poll_times) / SYNC_INTERVAL:.1f}",
        f"{100 * idle_server:.1f}",
    )


def measure_quarantine(server, settings, spam):
    quarantine, raws = Quarantine(settings), [path.read_bytes() for path in spam[:QUARANTINED_COUNT]]
    began, began_cpu, before = time.monotonic(), time.process_time(), get_server_cpu_seconds(server)
    for raw in raws:
        quarantine.add(raw, b"sender@example.com", [b"user@example.org"], score=9, subject="offer")
    spent = time.monotonic() - began, time.process_time() - began_cpu, get_server_cpu_seconds(server) - before
    wall, host, database = (f"{1000 * seconds / len(raws):.1f}" for seconds in spent)
    print(f"Quarantining one message takes {wall} ms: {host} ms of the host's CPU and {database} of the database's.")


def run_benchmark(server, scratch, directory, counts):
    url = server.create_database()
    mails = [
        LabeledMessage(path, label == "spam")
        for label in ("ham", "spam")
        for path in sorted(directory.glob(f"*.{label}"))
    ]
    ham_directory, spam_directory = write_by_class(scratch, mails)
    spam = sorted(spam_directory.iterdir())
    if len(spam) < CORRECTION_COUNT * len(counts):
        sys.exit(f"{directory} needs at least {CORRECTION_COUNT * len(counts)} files named *.spam")
    trainer = create_filter(scratch / "teacher", url)
    environment = {"MAILFILTER_HOME": trainer.settings.home, "MAILFILTER_DATABASE": url}
    run_mailfilter("train", "--ham", ham_directory, "--spam", spam_directory, env=environment)
    [(snapshot,)] = server.execute_sql("SELECT SUM(size) FROM ledger_revisions", url)
    print(f"A new host fetches {snapshot / 2**20:.1f} MB.")
    measure_quarantine(server, trainer.settings, spam)
    context = multiprocessing.get_context("spawn")
    reports, hosts, rows = context.Queue(), [], []
    try:
        for turn, count in enumerate(counts):
            joining = count - len(hosts)
            for number in range(len(hosts), count):
                hosts.append(context.Process(target=poll_ledger, args=(scratch / f"host{number}", url, reports)))
                hosts[-1].start()
            wait_for_changes(reports, joining)
            corrections = [path.read_bytes() for path in spam[turn * CORRECTION_COUNT :][:CORRECTION_COUNT]]
            rows.append(measure_replication(server, url, trainer, count, reports, corrections))
    finally:
        for host in hosts:
            host.kill()
            host.join()
    print_table(COLUMN_HEADERS, rows, ">" * len(COLUMN_HEADERS))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1, 2, 5, 10, 20])
    args = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command sets it
    server = Postgres()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            run_benchmark(server, Path(scratch), args.corpus, sorted(set(args.hosts)))
    finally:
        server.remove()


if __name__ == "__main__":
    main()
