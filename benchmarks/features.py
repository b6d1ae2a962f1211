"""Times features through each interface, at their usual size and ten times that:  python -m benchmarks.features

Each figure is the least CPU time of a few calls, including that of the daemon and all other child processes. A ratio
compares it with the same call at size 0. The input is synthetic, and every server is on loopback.
Needs Linux, the `test` group, Postfix's smtp-sink and unbound.
"""

import argparse
import ctypes
import os
import random
import resource
import shutil
import string
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.interfaces import write_maildir
from benchmarks.load import run_smtp_sink
from benchmarks.mail import print_results
from benchmarks.rules import generate_config
from benchmarks.search import generate_history_entries
from mailfilter import Filter
from mailfilter.app.preferences import add_preferences
from mailfilter.feedback.correspondents import SentMessage
from mailfilter.message.envelope import parse_recorded_envelope
from mailfilter.store.history import History
from mailfilter.store.outbound_usage import reserve_recipients
from mailfilter.store.rule_hits import pack_signals
from tests.authentication.zones import AUTHORIZED_CLIENT, build_txt_records, make_mail, sign_mail
from tests.message.attachment_builders import make_docx, make_message_with_attachment
from tests.message.media_builders import encode_image, make_pdf, make_pdf_text, make_qr_image
from tests.support.commands import MAILFILTER, find_free_port
from tests.support.daemon import Daemon
from tests.support.dns import run_dns_server
from tests.support.mail import COMMON_WORDS, HAM_WORDS, SPAM_WORDS, make_message, make_sample, write_samples
from tests.web.site import add_to_quarantine, serve_site

SCALES = 0, 1, 10
PR_SET_CHILD_SUBREAPER = 36
WORDS = COMMON_WORDS + HAM_WORDS + SPAM_WORDS

serial_numbers = count(1000)


def get_cpu_seconds(pid):
    """Return the CPU time of the process `pid` and all its descendants, running or exited."""
    seconds = 0
    with suppress(OSError):
        seconds += time.clock_gettime(~pid << 3 | 2)  # the clock that clock_getcpuclockid(3) returns
        if pid == os.getpid():
            seconds += sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        else:
            stat_fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            seconds += sum(map(int, stat_fields[13:15])) / os.sysconf("SC_CLK_TCK")
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            seconds += sum(get_cpu_seconds(int(child)) for child in path.read_text().split())
    return seconds


def measure_cpu_seconds(work, make_input=None, *, call_count=1, repeat_count=2):
    """Return the CPU time of one call of `work`. `make_input` returns its argument, and is not timed."""
    timings = []
    for _ in range(repeat_count):
        inputs = [(make_input(),) if make_input else () for _ in range(call_count)]
        start = get_cpu_seconds(os.getpid())
        for arguments in inputs:
            work(*arguments)
        timings.append((get_cpu_seconds(os.getpid()) - start) / call_count)
    return min(timings)


def run_command(*arguments, stdin=b""):
    subprocess.run([MAILFILTER, *map(str, arguments)], input=stdin, stdout=subprocess.DEVNULL, check=True)


def measure_command(*arguments, repeat_count=2):
    return measure_cpu_seconds(partial(run_command, *arguments), repeat_count=repeat_count)


def measure_stdin_command(make_input, *arguments):
    return measure_cpu_seconds(lambda raw: run_command(*arguments, stdin=raw), make_input)


def make_new_sample():
    return make_sample(next(serial_numbers), spam=False)


def generate_names(name_count):
    rng = random.Random(name_count)
    return ["".join(rng.choices(string.ascii_lowercase, k=9)) for _ in range(name_count)]


@contextmanager
def run_daemon():
    with run_smtp_sink(port := find_free_port()), Daemon("--relay", f"127.0.0.1:{port}") as daemon:
        yield daemon


def measure_smtp(daemon, make_input, call_count):
    def send_message(raw):
        assert daemon.send(raw).startswith("250")

    return measure_cpu_seconds(send_message, make_input, call_count=call_count)


def measure_config(label, config, home):
    (home / "config.toml").write_text(config)
    directory = write_samples(home.parent / "mail", range(1000, 2000), spam=False)
    yield f"{label}: filter", measure_stdin_command(make_new_sample, "filter")
    yield f"{label}: classify 1,000", measure_command("classify", directory, repeat_count=1)
    if label.endswith("rules"):  # without rules, the baseline is `classify`
        command = ("rules", "test") if "[[rules]]" in config else ("classify",)
        yield f"{label}: rules test 1,000", measure_command(*command, directory, repeat_count=1)
    with run_daemon() as daemon:
        yield f"{label}: filter, daemon", measure_stdin_command(make_new_sample, "filter")
        yield f"{label}: reload", measure_cpu_seconds(daemon.reload, repeat_count=1)


def measure_rules(home, scale):
    yield from measure_config("100 rules", generate_config(WORDS, 100 * scale, 0), home)


def measure_lists(home, scale):
    yield from measure_config("10,000 list entries", generate_config(WORDS, 0, 10_000 * scale), home)


def measure_protected_names(home, scale):
    entries = [f"{name[:4]} {name[4:]} <{name}@example.org>" for name in generate_names(200 * scale)]
    (home / "config.toml").write_text(f"protected_names = {entries}")
    yield "200 protected names: filter", measure_stdin_command(make_new_sample, "filter")
    yield "200 protected names: process", measure_cpu_seconds(Filter().process, make_new_sample, call_count=100)


def measure_outbound_limit(home, scale):
    (home / "config.toml").write_text(f"outbound_limit = {500 * scale}")
    for index in range(36 * scale):
        reserve_recipients(home, "li", 1, 500 * scale, time.time() - 10 * index)
    header = b"Received: from a.test (a.test [192.0.2.1]) (Authenticated sender: li) by mx.example.net with ESMTPSA\n"
    with run_daemon() as daemon:
        yield "outbound_limit, 36 sent: SMTP", measure_smtp(daemon, lambda: header + make_new_sample(), 50)
        assert "login=li" in daemon.log


def measure_correspondents(_home, scale):
    engine, now = Filter(), time.time()
    recipients = [("", f"a@{name}.com") for name in generate_names(1000 * scale)]
    engine.record_sent(SentMessage("", (recipient,), now) for recipient in recipients)

    def make_input():
        return make_new_sample().replace(b"a@example.org", b"a@supplier%d.com" % next(serial_numbers))

    yield "1,000 correspondents: process", measure_cpu_seconds(engine.process, make_input, call_count=100)


def measure_popular_domains(home, scale):
    if scale:
        (home / "top.csv").write_text("".join(f"{rank},site{rank}.com\n" for rank in range(100_000 * scale)))
        (home / "config.toml").write_text('popular_domains_file = "top.csv"')
    yield (
        "100,000 popular domains: indexing",
        measure_command("classify", "--json", home.parent / "spam", repeat_count=1),
    )
    yield "100,000 popular domains: filter", measure_stdin_command(make_new_sample, "filter")


def measure_attachments(_home, scale):
    def make_text():
        return " ".join(random.choices(HAM_WORDS[:20], k=300))

    def make_qr_code():
        image = make_qr_image(f"https://example.com/{next(serial_numbers)}")
        return encode_image(image.resize((int(300 * scale**0.5),) * 2))

    def make_input(name, make_file):
        return make_message_with_attachment(name, make_file()) if scale else make_message(make_text())

    files = {
        "2-page PDF": ("a.pdf", lambda: make_pdf(*(make_pdf_text(make_text()) for _ in range(2 * scale)))),
        "QR code": ("a.png", make_qr_code),
        "2-page docx": ("a.docx", lambda: make_docx("".join(f"<w:t>{make_text()}</w:t>" for _ in range(2 * scale)))),
    }
    for label, file in files.items():
        yield f"{label}: check", measure_cpu_seconds(Filter().check, partial(make_input, *file), call_count=10)
        yield f"{label}: filter", measure_stdin_command(partial(make_input, *file), "filter")
    with run_daemon() as daemon:
        for label, file in files.items():
            yield f"{label}: SMTP", measure_smtp(daemon, partial(make_input, *file), 10)


def measure_verification(home, scale):
    header = f"Return-Path: <a@vendor.example>\nReceived: from a.test ([{AUTHORIZED_CLIENT}]) by mx.test with ESMTP\n"
    raw = make_mail(body="The invoice is attached.\n" * 800)
    raw = header.encode() + sign_mail(raw).removesuffix(raw) * scale + raw
    with run_dns_server(home.parent, build_txt_records()) as address:
        (home / "config.toml").write_text(f'dns_resolver = "{address if scale else ""}"')
        for command in "filter", "explain":
            yield f"1 DKIM signature: {command}", measure_stdin_command(lambda: raw, command)
        process = partial(Filter().process, raw, "a@vendor.example", client=AUTHORIZED_CLIENT)
        [(_, envelope)] = Filter().verify([(raw, parse_recorded_envelope(raw))])
        assert not scale or "dkim=pass" in envelope.verification.summary
        yield "1 DKIM signature: process", measure_cpu_seconds(process, call_count=10)


def measure_preferences(_home, scale):
    senders = [f"a@{name}.com" for name in generate_names(400 * scale)]
    add_preferences(Filter().settings, "li@example.org", senders, spam=False)
    yield "400 preferences: add one", measure_command("preferences", "add", "a@example.com", "--for", "li@example.org")


def measure_pages(home, scale):
    (home / "config.toml").write_text(generate_config(WORDS, 100 * scale, 0))
    with serve_site() as site:
        History(site.settings).add(
            [
                entry._replace(signals=pack_signals(entry.signals, [f"rule_{index % 100}"]))
                for index, entry in enumerate(generate_history_entries(2000 * scale))
            ]
        )
        if scale:
            ham, spam = (
                write_samples(home / str(spam), range(2000, 2000 + 200 * scale), spam=spam) for spam in (False, True)
            )
            run_command("train", "--quiet", "--ham", ham, "--spam", spam)
        ids = [add_to_quarantine(site.settings, f"offer {index}") for index in range(20 * scale)]
        admin = site.sign_in()

        def fetch_page(path):
            assert admin.get(path).status == 200

        yield "100 rules: page", measure_cpu_seconds(partial(fetch_page, "/admin/rules"))
        yield "400 examples: review page", measure_cpu_seconds(partial(fetch_page, "/admin/review"))
        delete = partial(admin.post, "/admin/quarantine", {"action": "delete", "id": ids})
        yield "20 messages: delete", measure_cpu_seconds(delete, repeat_count=1)
        yield "20 messages: trash page", measure_cpu_seconds(partial(fetch_page, "/admin/quarantine"))


def measure_sort(home, scale):
    accounts = [
        write_maildir(home.parent / f"account{index}", (make_new_sample() for _ in range(10)))
        for index in range(3 * scale or 1)
    ]
    for account in accounts:
        write_maildir(account / ".Junk", [])
    run_command("sort", *accounts)

    def deliver_messages():
        for account in accounts:
            (account / "new" / f"{next(serial_numbers)}.host").write_bytes(make_new_sample())

    yield "3 accounts: sort", measure_cpu_seconds(lambda _: run_command("sort", *accounts), deliver_messages)


BENCHMARKS = {
    "rules": measure_rules,
    "lists": measure_lists,
    "names": measure_protected_names,
    "outbound": measure_outbound_limit,
    "correspondents": measure_correspondents,
    "popular": measure_popular_domains,
    "attachments": measure_attachments,
    "verification": measure_verification,
    "preferences": measure_preferences,
    "pages": measure_pages,
    "sort": measure_sort,
}


def iter_timings(benchmark, home, scale):
    """Run `benchmark`, with MAILFILTER_HOME set to `home` whenever it resumes."""
    os.environ["MAILFILTER_HOME"] = str(home)
    with closing(benchmark(home, scale)) as timings:
        for timing in timings:
            yield timing
            os.environ["MAILFILTER_HOME"] = str(home)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    args = parser.parse_args()
    # A command's decoder processes outlive it. As their parent, this process can still read their CPU time.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    for name in [name for name in os.environ if name.startswith("MAILFILTER_")]:
        del os.environ[name]
    rows = []
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        template = Path(scratch, "template")
        ham, spam = (write_samples(template / name, range(60), spam=name == "spam") for name in ("ham", "spam"))
        run_command("train", "--home", template / "home", "--ham", ham, "--spam", spam)
        for name in args.parts:
            homes = {scale: shutil.copytree(template, Path(scratch, f"{name}{scale}")) / "home" for scale in SCALES}
            # The scales alternate within each row, so that a change of the machine's load affects them alike.
            columns = [
                stack.enter_context(closing(iter_timings(BENCHMARKS[name], home, scale)))
                for scale, home in homes.items()
            ]
            for (label, baseline), *cells in zip(*columns, strict=True):
                timings = [seconds for _, seconds in cells]
                ratios = [f"{seconds / baseline:.1f}" for seconds in timings]
                rows.append((label, *(f"{1000 * seconds:,.1f}" for seconds in timings), *ratios))
    print_results(("CPU milliseconds", "Usual", "Ten times", "Usual / without", "Ten times / without"), rows)


if __name__ == "__main__":
    main()
