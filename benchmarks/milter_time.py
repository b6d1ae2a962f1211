"""The time that a milter adds to each message under a real Postfix: ours, beside rspamd's Bayes.

    python -m benchmarks.milter_time DIRECTORY [--tcp]

Both learn the first 500 of each class. Later messages then go, each on a new connection and in rotating order, to
three Postfixes that differ only in their milter: none, ours and rspamd's. A message's added time is its time from
connecting to QUIT, less its time with no milter. It needs root, rspamd, Redis and the `test` group.

The milters listen on Unix sockets unless --tcp is given. Over TCP, rspamd 3.4 adds some 40 ms more to each message,
the length of a delayed ACK, which says nothing about its filtering.
"""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.mail import build_argument_parser, print_results, split_first_per_class, write_by_class
from benchmarks.peers import Mailfilter, Rspamd
from tests.support.commands import find_free_port
from tests.support.daemon import Daemon, to_crlf
from tests.support.postfix import Postfix

TRAINING_COUNT = 500
WARM_UP_COUNT = 30


class AddedLatency(NamedTuple):
    """Seconds per message. `total_median` includes Postfix's own time."""

    median: float
    mean: float
    total_median: float
    flagged_count: int


class RspamdMilter(Rspamd):
    def __init__(self, socket):
        super().__init__()
        self._socket = socket

    def _build_settings(self):
        settings = super()._build_settings()
        proxy = settings["worker"]["rspamd_proxy"]
        proxy["bind_socket"] = [proxy["bind_socket"], f"{self._socket} mode=0666"]
        return settings


def split_corpus(mails, message_count):
    """Return the training set, and the bytes of `message_count` later messages at even intervals."""
    min_class_count = min(sum(mail.spam == spam for mail in mails) for spam in (False, True))
    training_set, later = split_first_per_class(mails, min(TRAINING_COUNT, min_class_count // 2))
    selected = later[:: max(len(later) // message_count, 1)][:message_count]
    return training_set, [to_crlf(mail.path.read_bytes()) for mail in selected]


def measure_added_latency(mails, messages=1000, *, tcp=False):
    """Return an AddedLatency for each of "no milter", "mailfilter" and "rspamd"."""
    training_set, raws = split_corpus(mails, messages)
    with ExitStack() as stack:
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sockets.chmod(0o755)
        ours, rspamd = stack.enter_context(Mailfilter()), stack.enter_context(RspamdMilter(sockets / "rspamd"))
        folders = write_by_class(ours.temp_directory, training_set)
        ours.train(*folders)
        rspamd.train(*folders)
        ports = {ours.name: find_free_port(), rspamd.name: rspamd.ports["milter"]}
        milters = {name: f"inet:127.0.0.1:{port}" if tcp else f"unix:{sockets / name}" for name, port in ports.items()}
        address = milters[ours.name].removeprefix("inet:")
        stack.enter_context(Daemon("--milter", address, protocols="", workers=2, env=ours.env))
        servers = {
            name: stack.enter_context(create_postfix(milter)) for name, milter in ({"no milter": ""} | milters).items()
        }
        _measure_send_times(servers, raws[:WARM_UP_COUNT])
        warmed = {name: _count_flagged(server) for name, server in servers.items()}
        times = _measure_send_times(servers, raws)
        flagged = {name: _count_flagged(server) - warmed[name] for name, server in servers.items()}

    def summarize_latency(name):
        differences = [taken - bare for taken, bare in zip(times[name], times["no milter"], strict=True)]
        return AddedLatency(
            statistics.median(differences), statistics.fmean(differences), statistics.median(times[name]), flagged[name]
        )

    return {name: summarize_latency(name) for name in servers}


def measure_median_latency_ms(mails):
    """Return the median added latency of mailfilter and of rspamd."""
    latencies = measure_added_latency(mails)
    return latencies["mailfilter"].median * 1000, latencies["rspamd"].median * 1000


def create_postfix(milter, *settings):
    postfix = Postfix(find_free_port())
    postfix.configure(
        "-e",
        f"smtpd_milters = {milter}",
        "milter_default_action = tempfail",
        "milter_header_checks = regexp:{{/^X-Spam(-Flag)?: yes/ INFO flagged}}",
        "relay_transport = discard",
        "max_use = 1000000",
    )
    for setting in settings:
        postfix.configure("-e", setting)
    return postfix


def _count_flagged(postfix):
    return postfix.read_log().count(": flagged\n")


def _measure_send_times(servers, raws):
    times = {name: [] for name in servers}
    order = list(servers)
    for raw in raws:
        order.append(order.pop(0))
        for name in order:
            began = time.perf_counter()
            code = servers[name].send(raw)
            times[name].append(time.perf_counter() - began)
            if code != 250:
                raise SystemExit(f"Postfix with {name} answered {code}:\n{servers[name].read_log()[-1000:]}")
    return times


def main():
    parser = build_argument_parser(__doc__)
    parser.add_argument("--messages", type=int, default=1000, help="how many to time")
    parser.add_argument("--tcp", action="store_true", help="reach the milters over loopback TCP")
    args = parser.parse_args()
    latencies = measure_added_latency(args.corpus, args.messages, tcp=args.tcp)
    rows = [
        (name, *(f"{seconds * 1000:.2f}" for seconds in added[:3]), str(added.flagged_count))
        for name, added in latencies.items()
    ]
    print_results(("Milter", "Added ms, median", "Added ms, mean", "Whole ms, median", "Flagged"), rows)
    ours, theirs = latencies["mailfilter"], latencies["rspamd"]
    print(f"\nOurs over rspamd's: {ours.median / theirs.median:.2f} by medians, {ours.mean / theirs.mean:.2f} by means")


if __name__ == "__main__":
    main()
