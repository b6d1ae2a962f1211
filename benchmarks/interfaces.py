"""Times the remaining user-facing interfaces on small and large inputs:  python -m benchmarks.interfaces DIRECTORY

Time should grow no faster than the input. Large ledgers and folders repeat DIRECTORY's mail under new Message-IDs.
Needs Linux, the `test` group, Postfix's smtp-sink, and about 3 GB of temporary space.
"""

import gzip
import itertools
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.load import measure_time, measure_under_load, run_smtp_sink, submit_message, to_smtp_data
from benchmarks.mail import build_argument_parser, print_results
from benchmarks.peers import Mailfilter
from mailfilter import Filter
from mailfilter.store.quarantine.queries import Quarantine
from tests.support.commands import find_free_port
from tests.support.daemon import Daemon, send_spamd_request

KB, MB = 1 << 10, 1 << 20


def generate_distinct_messages(mails, count, spam=None):
    selected = itertools.cycle([mail for mail in mails if spam in (None, mail.spam)])
    for number, mail in zip(range(count), selected, strict=False):
        raw = mail.path.read_bytes()
        yield b"Message-ID: <%d@example.org>\n" % number + (raw.partition(b"\n")[2] if raw[:5] == b"From " else raw)


def write_mbox(path, raws, opener=open):
    with opener(path, "wb") as file:
        for raw in raws:
            file.write(
                b"From a@example.org Mon Jan  4 10:00:00 2027\n" + raw.replace(b"\nFrom ", b"\n>From ") + b"\n\n"
            )
    return path


def write_files(directory, raws, compress=bytes, name="{:07}.eml"):
    directory.mkdir(parents=True)
    for number, raw in enumerate(raws):
        (directory / name.format(number)).write_bytes(compress(raw))
    return directory


def write_maildir(path, raws, compress=bytes):
    write_files(path / "cur", raws, compress, "{:07}.host:2,S")
    for part in ("new", "tmp"):
        (path / part).mkdir()
    return path


def measure_median_seconds(work, *arguments, repeats=3):
    return median(measure_time(work, *arguments).wall for _ in range(repeats))


def measure_by_ledger_size(mails, scratch, size):
    mbox_paths = [
        write_mbox(scratch / f"{spam}.mbox", generate_distinct_messages(mails, size // 2, spam))
        for spam in (False, True)
    ]
    sample = mails[0].path.read_bytes()
    fresh = (b"Message-ID: <new-%d@example.org>\n\nsee you at noon\n" % number for number in itertools.count())
    with Mailfilter() as ours:
        yield "train", measure_median_seconds(ours.train, *mbox_paths, repeats=1)
        yield "train again, nothing new", measure_median_seconds(ours.train, *mbox_paths, repeats=1)
        yield (
            "train, one more message",
            measure_median_seconds(lambda: ours.run("train", "--ham", "-", stdin=next(fresh))),
        )
        engine = Filter(ours.env["MAILFILTER_HOME"])
        yield "Filter.learn", measure_median_seconds(lambda: engine.learn(next(fresh), spam=False))
        yield "Filter.check", measure_median_seconds(engine.check, sample, repeats=101)
        for arguments in ("--help", "status", "explain", "filter", "words free", "words --top"):
            yield arguments, measure_median_seconds(partial(ours.run, *arguments.split(), stdin=sample))
        for arguments in ("evaluate", "rebuild", f"backup {scratch}/backup-{size}"):
            yield arguments.split()[0], measure_median_seconds(partial(ours.run, *arguments.split()), repeats=1)


def measure_by_folder_size(mails, scratch, size):
    quick_gzip = partial(gzip.compress, compresslevel=1)
    formats = {
        "folder of files": write_files,
        "Maildir": write_maildir,
        "Maildir, gzip": partial(write_maildir, compress=quick_gzip),
        "mbox": write_mbox,
        "mbox, gzip": partial(write_mbox, opener=partial(gzip.open, compresslevel=1)),
    }
    with open_trained_filter(mails, scratch) as ours:
        for index, (name, write) in enumerate(formats.items()):
            path = write(scratch / f"{size}-{index}", generate_distinct_messages(mails, size))
            yield f"classify: {name}", measure_median_seconds(ours.run, "classify", "--json", path, repeats=1)


def measure_by_message_size(mails, scratch, size):
    lines = (b"line %d of a long report about the budget\n" % number for number in itertools.count())
    cells = (b'<tr><td style="color:#333"><a href="/%d">offer</a></td></tr>\n' % number for number in itertools.count())
    hop = find_free_port()
    with open_trained_filter(mails, scratch) as ours, run_smtp_sink(hop):
        engine = Filter(ours.env["MAILFILTER_HOME"])
        engine.warm_up()
        with Daemon("--relay", f"127.0.0.1:{hop}", protocols="smtp lmtp spamd", workers=2, env=ours.env) as daemon:
            for kind, pieces in (("plain", lines), ("html", cells)):
                raw = b"Subject: report\nContent-Type: text/%s\n\n" % kind.encode()
                raw += b"".join(itertools.islice(pieces, size // 40))[:size]
                yield f"{kind}: Filter.check", measure_median_seconds(engine.check, raw)
                yield f"{kind}: filter", measure_median_seconds(partial(ours.run, "filter", stdin=raw))
                yield f"{kind}: SMTP", measure_median_seconds(submit_message, daemon.ports["smtp"], to_smtp_data(raw))
                yield (
                    f"{kind}: LMTP",
                    measure_median_seconds(submit_message, daemon.ports["lmtp"], to_smtp_data(raw), b"LHLO"),
                )
                yield (
                    f"{kind}: spamd",
                    measure_median_seconds(send_spamd_request, daemon.ports["spamd"], "PROCESS", raw),
                )


def measure_by_client_count(mails, scratch, clients):
    raws, hop = list(generate_distinct_messages(mails, 3000)), find_free_port()
    data = list(map(to_smtp_data, raws))
    with open_trained_filter(mails, scratch) as ours, run_smtp_sink(hop, "-L"):
        relay = f"lmtp:127.0.0.1:{hop}"
        with Daemon("--relay", relay, protocols="smtp lmtp spamd", workers=2, env=ours.env) as daemon:
            protocols = {
                "SMTP to LMTP": (partial(submit_message, daemon.ports["smtp"]), data),
                "LMTP to LMTP": (partial(submit_message, daemon.ports["lmtp"], hello=b"LHLO"), data),
                "spamd": (lambda raw: "EX_OK" in send_spamd_request(daemon.ports["spamd"], "CHECK", raw)[0], raws),
            }
            for name, (send, payloads) in protocols.items():
                load = measure_under_load(send, payloads, clients)
                if load.refused_count:
                    raise SystemExit(f"{name}: {load.refused_count} refused")
                yield f"{name}, each message", 1 / load.rate


def measure_by_quarantine_size(mails, _scratch, size):
    with Mailfilter() as ours:
        quarantine = Quarantine(Filter(ours.env["MAILFILTER_HOME"]).settings)
        add = partial(quarantine.add, sender=b"a@example.org", score=9.0, subject="offer")
        for number, raw in enumerate(generate_distinct_messages(mails, size, True)):
            quarantine_id = add(raw, recipients=[b"user%d@example.net" % (number % 1000)])
        yield "add one", measure_median_seconds(partial(add, raw, recipients=[b"b@example.net"]), repeats=21)
        yield "status", measure_median_seconds(ours.run, "status")
        for arguments in ("list", "list --recipient user7@example.net", f"show {quarantine_id}"):
            yield (
                " ".join(arguments.split()[: 2 if "--" in arguments else 1]),
                measure_median_seconds(ours.run, "quarantine", *arguments.split()),
            )


@contextmanager
def open_trained_filter(mails, scratch):
    with Mailfilter() as ours:
        ours.train(
            *(
                write_mbox(scratch / f"few-{spam}.mbox", generate_distinct_messages(mails, 500, spam))
                for spam in (False, True)
            )
        )
        yield ours


BENCHMARKS = {
    "ledger": (measure_by_ledger_size, (1000, 20_000, 200_000), "{:,} learned".format),
    "folder": (measure_by_folder_size, (1000, 10_000), "{:,} messages".format),
    "message": (measure_by_message_size, (KB, 2 * MB, 20 * MB), lambda size: f"{size // KB:,} KB"),
    "clients": (measure_by_client_count, (1, 20, 200), "{} clients".format),
    "quarantine": (measure_by_quarantine_size, (10_000, 100_000), "{:,} quarantined".format),
}


def main():
    parser = build_argument_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    args = parser.parse_args()
    for name in args.parts:
        part, sizes, title = BENCHMARKS[name]
        with tempfile.TemporaryDirectory() as scratch:
            columns = [dict(part(args.corpus, Path(scratch), size)) for size in sizes]
        rows = [(work, *(f"{1000 * column[work]:,.1f}" for column in columns)) for work in columns[0]]
        print_results(("Milliseconds", *map(title, sizes)), rows)
        print(flush=True)


if __name__ == "__main__":
    main()
