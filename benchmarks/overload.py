"""Measures the daemon's memory, and the latency of ordinary mail, during floods of expensive messages.

    python -m benchmarks.overload [--memory-limit 1GB] [--workers 2]

Each flood is sent once, all at the same time, to a daemon and Postfix's smtp-sink on loopback. Memory is the summed
PSS of the daemon's processes. Needs Linux, Postfix and the `test` group. Exits 1 if an ordinary message is refused or
waits a second.
"""

import argparse
import sys
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.daemon_memory import measure_total_pss_mb
from benchmarks.load import run_smtp_sink, submit_message, to_smtp_data
from tests.message.adversarial import MESSAGE_FACTORIES
from tests.message.attachment_builders import make_message_with_attachment
from tests.message.builders import make_base64_part, make_message, make_multipart, make_part
from tests.message.media_builders import encode_image, make_pdf, make_pdf_qr_code, make_slow_pdf
from tests.support.commands import find_free_port
from tests.support.daemon import Daemon, send_spamd_request
from tests.support.mail import train_on_samples

LARGE_MESSAGE_SIZE = 60_000_000
SLOW_MESSAGE_SIZE = 120_000


def generate_floods(daemon):
    """Yield each flood's name, its client count, and a function that sends a message and returns its acceptance."""

    def make_smtp_sender(raw):
        return partial(submit_message, daemon.ports["smtp"], to_smtp_data(raw))

    def make_spamd_sender(request):
        return lambda: "EX_OK" in send_spamd_request(daemon.ports["spamd"], "CHECK", request, "Compress: zlib\r\n")[0]

    large = b"Subject: large\r\n\r\n" + (b"x" * 998 + b"\r\n") * (LARGE_MESSAGE_SIZE // 1000)
    yield "60 MB by SMTP", 40, make_smtp_sender(large)
    yield "60 MB by spamd, compressed", 40, make_spamd_sender(zlib.compress(large))
    yield (
        "20 MB of X-Spam-Flag",
        10,
        make_smtp_sender(b"X-Spam-Flag: YES\r\nA: b\r\n" * (LARGE_MESSAGE_SIZE // 72) + b"\r\nbody\r\n"),
    )
    multipart = b"Content-Type: multipart/mixed; boundary=b\r\n\r\n"
    yield "120 KB of empty parts", 60, make_smtp_sender(multipart + b"--b\r\n\r\n" * (SLOW_MESSAGE_SIZE // 7))
    yield "1 MB of empty parts", 60, make_smtp_sender(multipart + b"--b\r\n\r\n" * 150_000)
    # Each page is unique, since parsed style sheets are cached.
    rules = MESSAGE_FACTORIES["rules"](SLOW_MESSAGE_SIZE - 20_000)
    pages = iter([to_smtp_data(rules.replace(b".y", b".y%d" % number)) for number in range(60)])
    yield "100 KB of style rules", 60, lambda: submit_message(daemon.ports["smtp"], next(pages))
    pdfs = (make_pdf(b"%% %d\n" % number + make_pdf_qr_code("https://a.example/")) for number in range(200))
    for name, files in ("PDFs", pdfs), ("PDFs that hang", map(make_slow_pdf, map(str, range(30)))):
        payloads = [to_smtp_data(make_message_with_attachment("a.pdf", file)) for file in files]
        yield name, len(payloads), lambda payloads=payloads: submit_message(daemon.ports["smtp"], payloads.pop())


def make_ordinary_payload():
    """Return a message with an inline image that is in no cache."""
    image = make_base64_part(encode_image(Image.effect_noise((120, 40), 50)), "image/png")
    return to_smtp_data(make_message(make_multipart(make_part("See you at noon."), image)))


def measure_flood(daemon, clients, send):
    """Return the accepted count, the peak memory, and the maximum latency of ordinary mail (infinite if refused)."""
    memory, latencies = [], []
    with ThreadPoolExecutor(clients) as pool:
        sending = [pool.submit(send) for _ in range(clients)]
        while not latencies or not all(future.done() for future in sending):
            ordinary = make_ordinary_payload()
            began = time.perf_counter()
            accepted = submit_message(daemon.ports["smtp"], ordinary)
            latencies.append(time.perf_counter() - began if accepted else float("inf"))
            memory.append(measure_total_pss_mb(daemon))
    return sum(future.result() for future in sending), max(memory), max(latencies)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory-limit", default="1GB")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    max_latency = 0
    with tempfile.TemporaryDirectory() as scratch, run_smtp_sink(port := find_free_port()):
        train_on_samples(Path(scratch), MAILFILTER_HOME=(home := Path(scratch, "home")))
        flags = ("--home", home, "--relay", f"127.0.0.1:{port}", "--memory-limit", args.memory_limit)
        with Daemon(*flags, protocols="smtp spamd", workers=args.workers) as daemon:
            print(f"idle: {measure_total_pss_mb(daemon):.0f} MB")
            for name, clients, send in generate_floods(daemon):
                accepted, memory, wait = measure_flood(daemon, clients, send)
                print(f"{name}: {accepted} of {clients} taken; {memory:.0f} MB; ordinary mail waited {wait:.2f} s")
                max_latency = max(max_latency, wait)
    return int(max_latency >= 1)


if __name__ == "__main__":
    sys.exit(main())
