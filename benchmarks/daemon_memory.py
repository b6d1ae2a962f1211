"""Shows that the daemon's memory stays flat, as the summed PSS of all its processes.

    python -m benchmarks.daemon_memory DIRECTORY [--count 100000] [--workers 2]

DIRECTORY contains messages named *.ham and *.spam. They are learned, and then sent repeatedly over SMTP and spamd,
with occasional training examples, to a daemon and a next hop on loopback. Needs Linux and the `test` group. Exits 1
if a message is refused, or if memory exceeds MAX_MEMORY_MB or grows after the first fifth of the run.
"""

import argparse
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.mail import LabeledMessage, write_by_class
from mailfilter.client.spamc import send_tell_request
from mailfilter.config.sockets import get_private_socket_path
from tests.support.commands import run_mailfilter
from tests.support.daemon import Daemon, send_spamd_request
from tests.support.next_hop import NextHop

STEP_COUNT = 10
CLIENT_COUNT = 8
MAX_MEMORY_MB = 200
MAX_GROWTH_RATIO = 1.1


def measure_total_pss_mb(daemon):
    reports = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (daemon.process.pid, *daemon.list_child_pids())]
    return sum(int(re.search(r"^Pss: +(\d+)", report, re.M)[1]) for report in reports) / 1024


def make_numbered_message(paths, number):
    """Return a unique message, so that a cache cannot hide a leak."""
    return b"Message-ID: <%d@example.org>\n" % number + paths[number % len(paths)].read_bytes() + b"\n"


def send_numbered_message(daemon, paths, number):
    raw = make_numbered_message(paths, number)
    if number % 10:
        return daemon.send(raw, f"{number}@example.org").startswith("250")
    return "EX_OK" in send_spamd_request(daemon.ports["spamd"], "PROCESS", raw)[0]


def train_home(home, paths):
    ham, spam = write_by_class(home.parent, [LabeledMessage(path, path.suffix == ".spam") for path in paths])
    run_mailfilter("train", "--home", home, "--ham", ham, "--spam", spam)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    paths = sorted([*args.corpus.glob("*.ham"), *args.corpus.glob("*.spam")])
    if not paths:
        parser.error(f"{args.corpus} holds no *.ham or *.spam")
    readings, refused = [], 0
    with tempfile.TemporaryDirectory() as scratch, NextHop() as hop, ThreadPoolExecutor(CLIENT_COUNT) as pool:
        train_home(home := Path(scratch, "home"), paths)
        with Daemon("--home", home, "--relay", hop.address, protocols="smtp spamd", workers=args.workers) as daemon:
            print("Messages  Summed PSS, MB")
            for step in range(STEP_COUNT):
                numbers = range(args.count * step // STEP_COUNT, args.count * (step + 1) // STEP_COUNT)
                send_tell_request(
                    get_private_socket_path(home),
                    make_numbered_message(paths, step),
                    paths[step % len(paths)].suffix == ".spam",
                )
                refused += sum(
                    not accepted for accepted in pool.map(partial(send_numbered_message, daemon, paths), numbers)
                )
                hop.messages.clear()
                hop.sessions.clear()
                readings.append(measure_total_pss_mb(daemon))
                print(f"{numbers.stop:8}  {readings[-1]:14.1f}", flush=True)
    growth = readings[-1] / readings[STEP_COUNT // 5 - 1]
    print(f"refused {refused}; highest {max(readings):.1f} MB; {growth - 1:+.1%} after the first fifth")
    return int(refused > 0 or growth > MAX_GROWTH_RATIO or max(readings) > MAX_MEMORY_MB)


if __name__ == "__main__":
    sys.exit(main())
