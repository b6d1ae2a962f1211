"""Speed beside the peers, through every interface:  python -m benchmarks.speed DIRECTORY

Each row is interleaved with its peer, and is the median of --repeats. Startup is included. Settings are the
defaults, except that MAILFILTER_AUTHSERV_ID is passed on. The parts are:

  commands         classify after the first 500 of each class, and train on all, beside bogofilter
  cold             classify after only 50 of each class
  nightly          the first blocks of 250 messages, each classified and then learned, with the daemon running
  newsletters      classify and train on 2,000 messages of 40 KB or more, made from the folder's HTML mail
  against_rspamd   the same as `commands`, beside rspamd
  daemon_and_pipe  filter, train --spam -, the SMTP proxy and spamd
  milter           under Postfix, as root

The first four need bogofilter. The others need Linux, the `test` group, rspamd, redis-server and Postfix.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import mailfilter
from benchmarks.daemon_memory import measure_total_pss_mb
from benchmarks.load import Timing, measure_time, measure_under_load, run_smtp_sink, submit_message, to_smtp_data
from benchmarks.mail import (
    build_argument_parser,
    generate_long_newsletters,
    print_results,
    split_first_per_class,
    write_by_class,
    write_unlabeled,
)
from benchmarks.peers import CLIENT_COUNT, Bogofilter, Mailfilter, Rspamd, run_server
from tests.support.commands import find_free_port
from tests.support.daemon import Daemon, send_spamd_request

INITIAL_TRAINING_COUNT = 500
COLD_START_COUNT = 50
BLOCK_SIZE, BLOCK_COUNT = 250, 8
NEWSLETTER_COUNT = 2000
SENT_COUNT = 2000
SMTP_CLIENT_COUNT = 8
PIPED_COUNT = 40
STOCK_RELAY_SCRIPT = """
import socket, sys, time
from aiosmtpd import controller, handlers
socket.getfqdn = lambda name="": "localhost"
controller.Controller(handlers.Proxy("127.0.0.1", int(sys.argv[2])), "127.0.0.1", int(sys.argv[1])).start()
time.sleep(3600)
"""


class NightlyTiming(NamedTuple):
    classify_wall: float
    classify_cpu: float
    train_wall: float
    train_cpu: float


def measure_interleaved(repeats, *measures):
    """Run `measures` in turn `repeats` times, and return the field-wise medians of each one's results."""
    turns = [[measure() for measure in measures] for _ in range(repeats)]
    return [type(runs[0])(*map(median, zip(*runs, strict=True))) for runs in zip(*turns, strict=True)]


def format_row(work, peer, ours, theirs, unit):
    digits = 1 if unit == "ms" else 0
    return work, peer, f"{ours:,.{digits}f} {unit}", f"{theirs:,.{digits}f} {unit}", f"{ours / theirs:.2f}x"


def format_rate_row(work, peer, count, ours, theirs):
    return *format_row(work, peer.name, count / ours.wall, count / theirs.wall, "/s"), f"{theirs.cpu / ours.cpu:.2f}x"


def measure_classification(work, peer, mails, training_count, scratch, repeats):
    early, late = split_first_per_class(mails, training_count)
    training_directories, test_directory = (
        write_by_class(scratch / "few", early),
        write_unlabeled(scratch / "test", late or mails),
    )
    with Mailfilter() as ours, peer() as theirs:
        for candidate in ours, theirs:
            candidate.train(*training_directories)
        costs = measure_interleaved(
            repeats, *(partial(measure_time, candidate.run_classifier, test_directory) for candidate in (ours, theirs))
        )
    return format_rate_row(work, peer, len(late or mails), *costs)


def measure_training(work, peer, mails, scratch, repeats):
    everything = write_by_class(scratch / "all", mails)

    def train(kind):
        with kind() as fresh:
            return measure_time(fresh.train, *everything)

    return format_rate_row(
        work, peer, len(mails), *measure_interleaved(repeats, partial(train, Mailfilter), partial(train, peer))
    )


def measure_commands(mails, scratch, repeats, peer=Bogofilter):
    yield measure_classification("classify", peer, mails, INITIAL_TRAINING_COUNT, scratch, repeats)
    yield measure_training("train", peer, mails, scratch, repeats)


def measure_against_rspamd(mails, scratch, repeats):
    """rspamd's own CPU time is not counted, since it runs as a server."""
    return (result[:5] for result in measure_commands(mails, scratch, repeats, Rspamd))


def measure_cold(mails, scratch, repeats):
    yield measure_classification(
        f"classify, {COLD_START_COUNT} of each learned", Bogofilter, mails, COLD_START_COUNT, scratch, repeats
    )


def measure_nightly(mails, scratch, repeats):
    blocks = [mails[start : start + BLOCK_SIZE] for start in range(0, len(mails) - BLOCK_SIZE + 1, BLOCK_SIZE)][
        :BLOCK_COUNT
    ]

    def replay(kind):
        nights = []
        with kind() as peer:
            peer.train(*write_by_class(scratch / "night", blocks[0]))
            if kind is Mailfilter:
                peer.enter_context(Daemon(protocols="spamd", workers=2, env=peer.env))
            for block in blocks[1:]:
                scoring = measure_time(peer.run_classifier, write_unlabeled(scratch / "test", block))
                nights.append(
                    NightlyTiming(*scoring, *measure_time(peer.train, *write_by_class(scratch / "night", block)))
                )
        return NightlyTiming(*map(mean, zip(*nights, strict=True)))

    if len(blocks) > 1:
        nights = measure_interleaved(repeats, partial(replay, Mailfilter), partial(replay, Bogofilter))
        timings = (Timing(*night[:2]) for night in nights)
        # The daemon's CPU time is not counted, so there is no ratio per CPU second.
        yield format_rate_row(f"classify of {BLOCK_SIZE}", Bogofilter, BLOCK_SIZE, *timings)[:5]
        yield format_rate_row(
            f"train of {BLOCK_SIZE} more", Bogofilter, BLOCK_SIZE, *(Timing(*night[2:]) for night in nights)
        )


def measure_newsletters(mails, scratch, repeats):
    if newsletters := generate_long_newsletters(scratch / "newsletters", mails, NEWSLETTER_COUNT):
        yield measure_classification(
            "classify, long newsletters", Bogofilter, newsletters, COLD_START_COUNT, scratch, repeats
        )
        yield measure_training("train, long newsletters", Bogofilter, newsletters, scratch, repeats)


def measure_daemon_and_pipe(mails, scratch, repeats):
    training_directories = write_by_class(scratch / "training", mails[: len(mails) // 2])
    raws = [mail.path.read_bytes() for mail in mails[len(mails) // 2 :][:SENT_COUNT]]
    hop, stock = find_free_port(), find_free_port()
    with Mailfilter() as ours, run_smtp_sink(hop):
        ours.train(*training_directories)
        yield measure_pipe(ours, "filter, no daemon", "import numpy", raws)
        with Daemon("--relay", f"127.0.0.1:{hop}", protocols="smtp spamd", workers=2, env=ours.env) as daemon:
            yield measure_pipe(ours, "filter, daemon running", "", raws)
            with run_server([sys.executable, "-c", STOCK_RELAY_SCRIPT, stock, hop], stock):
                sends = (partial(submit_message, port) for port in (daemon.ports["smtp"], stock))
                data = list(map(to_smtp_data, raws))
                proxy, relay = measure_interleaved(
                    repeats, *(partial(measure_under_load, send, data, SMTP_CLIENT_COUNT) for send in sends)
                )
            yield format_row("SMTP proxy", "stock aiosmtpd", proxy.rate, relay.rate, "/s")
            yield format_row("SMTP proxy, p99", "stock aiosmtpd", 1000 * proxy.p99, 1000 * relay.p99, "ms")
            yield "SMTP proxy, refused", "stock aiosmtpd", f"{proxy.refused_count:g}", f"{relay.refused_count:g}", ""
            with Rspamd() as rspamd:
                rspamd.train(*training_directories)
                senders = (
                    lambda raw: "EX_OK" in send_spamd_request(daemon.ports["spamd"], "CHECK", raw)[0],
                    lambda raw: b"score" in rspamd.post_message("normal", "/checkv2", raw),
                )
                own, theirs = measure_interleaved(
                    repeats, *(partial(measure_under_load, sender, raws, CLIENT_COUNT) for sender in senders)
                )
            yield format_row("spamd protocol", "rspamd, over HTTP", own.rate, theirs.rate, "/s")
            yield "daemon's memory, two workers", "", f"{measure_total_pss_mb(daemon):.0f} MB", "", ""
            yield measure_single_examples(ours, raws)


def measure_pipe(ours, work, code, raws):
    def run_baseline():
        subprocess.run([sys.executable, "-c", code], check=True)

    turns = [
        (measure_time(partial(ours.run, "filter", stdin=raw)).wall, measure_time(run_baseline).wall)
        for raw in raws[:PIPED_COUNT]
    ]
    return format_row(work, f"python -c '{code}'", *(1000 * median(times) for times in zip(*turns, strict=True)), "ms")


def measure_single_examples(ours, raws):
    commands = ("train", "--spam", "-"), ("filter",)
    turns = [
        [measure_time(partial(ours.run, *arguments, stdin=raw)).wall for arguments in commands]
        for raw in raws[-PIPED_COUNT:]
    ]
    times = (1000 * median(times) for times in zip(*turns, strict=True))
    return format_row("train --spam -, daemon running", "filter, daemon running", *times, "ms")


def measure_milter(mails, _scratch, _repeats):
    if os.geteuid() != 0:
        yield "milter, time added", "rspamd", "needs root", "", ""
        return
    from benchmarks.milter_time import measure_median_latency_ms

    yield format_row("milter, time added", "rspamd", *measure_median_latency_ms(mails), "ms")


def main():
    parts = {
        "commands": measure_commands,
        "cold": measure_cold,
        "nightly": measure_nightly,
        "newsletters": measure_newsletters,
        "against_rspamd": measure_against_rspamd,
        "daemon_and_pipe": measure_daemon_and_pipe,
        "milter": measure_milter,
    }
    parser = build_argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    # An installed package has its bytecode, and a checkout may not.
    compileall.compile_dir(Path(mailfilter.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        rows = [result for name in args.parts for result in parts[name](args.corpus, Path(scratch), args.repeats)]
    print_results(
        ("Work", "Peer", "mailfilter", "The peer", "Ratio", "Per CPU second"),
        [(*row, "")[:6] for row in rows],
        left_column_count=2,
    )


if __name__ == "__main__":
    main()
