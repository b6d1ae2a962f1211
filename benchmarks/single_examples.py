"""Single training examples through the daemon, beside rspamd:  python -m benchmarks.single_examples DIRECTORY

Both first learn all but the last 300 messages, which four clients then submit. The daemon's writes are the pages
that it dirties, as the kernel counts them. Needs Linux, the `test` group, rspamd and redis-server.
"""

import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.daemon_memory import measure_total_pss_mb
from benchmarks.mail import build_argument_parser, print_results, write_by_class
from benchmarks.peers import CLIENT_COUNT, Mailfilter, Rspamd
from mailfilter.client.spamc import send_tell_request
from mailfilter.config.sockets import get_private_socket_path
from mailfilter.engine import Filter
from tests.support.commands import wait_until
from tests.support.daemon import Daemon

EXAMPLE_COUNT = 300


def measure_submissions(submit, examples):
    """Return the elapsed seconds, and the reply to each of `examples`."""
    with ThreadPoolExecutor(CLIENT_COUNT) as clients:
        began = time.perf_counter()
        answers = list(clients.map(lambda example: submit(*example), examples))
        return time.perf_counter() - began, answers


def get_written_mb(daemon):
    counts = [Path(f"/proc/{pid}/io").read_text() for pid in (daemon.process.pid, *daemon.list_child_pids())]
    return sum(int(re.search(r"^write_bytes: (\d+)", count, re.M)[1]) for count in counts) / 1e6


def measure_mailfilter(training_directories, examples):
    """Return examples per second, the delay until the model has them all, the MB written, and the peak memory."""
    with Mailfilter() as peer:
        peer.train(*training_directories)
        engine, memory, ended = Filter(peer.temp_directory / "home"), [], threading.Event()

        def watch():
            while not ended.wait(0.1):
                memory.append(measure_total_pss_mb(daemon))

        with Daemon(protocols="spamd", workers=2, env=peer.env) as daemon:
            known, written = sum(engine.model_state()[:2]), get_written_mb(daemon)
            threading.Thread(target=watch, daemon=True).start()
            seconds, outcomes = measure_submissions(
                lambda raw, spam: send_tell_request(get_private_socket_path(engine.settings.home), raw, spam), examples
            )
            answered = time.perf_counter()
            wait_until(lambda: sum(engine.model_state()[:2]) >= known + outcomes.count("new"))
            fitted = time.perf_counter() - answered
            ended.set()
            return (
                len(examples) / seconds,
                fitted,
                get_written_mb(daemon) - written,
                max([*memory, measure_total_pss_mb(daemon)]),
            )


def measure_rspamd(training_directories, examples):
    with Rspamd() as peer:
        peer.train(*training_directories)
        seconds, _ = measure_submissions(
            lambda raw, spam: peer.post_message("controller", "/learnspam" if spam else "/learnham", raw), examples
        )
    return len(examples) / seconds


def main():
    parser = build_argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    examples = [(mail.path.read_bytes(), mail.spam) for mail in args.corpus[-EXAMPLE_COUNT:]]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        training_directories = write_by_class(Path(scratch), args.corpus[:-EXAMPLE_COUNT])
        for _ in range(args.repeats):
            (rate, fitted, written, memory), theirs = (
                measure_mailfilter(training_directories, examples),
                measure_rspamd(training_directories, examples),
            )
            figures = f"{rate / theirs:.2f}x", f"{fitted:.2f} s", f"{written:.0f} MB", f"{memory:.0f} MB"
            rows.append((f"{rate:.0f}/s", f"{theirs:.0f}/s", *figures))
    print_results(
        ("mailfilter", "rspamd", "Ratio", "Fitted after", "Written", "Peak memory"), rows, left_column_count=0
    )


if __name__ == "__main__":
    main()
