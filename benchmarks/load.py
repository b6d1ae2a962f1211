"""Timers, and a minimal SMTP and LMTP client that leaves most of the CPU to the server under test."""

import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.peers import run_server
from tests.support.commands import require_program
from tests.support.daemon import to_crlf


class Timing(NamedTuple):
    """In seconds. `cpu` is the time of the child processes that exited during the measurement."""

    wall: float
    cpu: float


class LoadResult(NamedTuple):
    rate: float
    p99: float
    refused_count: int


def measure_time(work, *arguments):
    def get_child_cpu_time():
        return os.times().children_user + os.times().children_system

    start, used = time.perf_counter(), get_child_cpu_time()
    work(*arguments)
    return Timing(time.perf_counter() - start, get_child_cpu_time() - used)


def measure_under_load(send, payloads, clients):
    """Send `payloads` from `clients` threads, after a short warm-up. `send` returns whether one was accepted."""

    def measure_send(payload):
        start = time.perf_counter()
        return send(payload), time.perf_counter() - start

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(send, payloads[: len(payloads) // 50]))
        start = time.perf_counter()
        accepted, latencies = zip(*pool.map(measure_send, payloads), strict=True)
        seconds = time.perf_counter() - start
    return LoadResult(len(payloads) / seconds, sorted(latencies)[int(0.99 * len(latencies))], accepted.count(False))


def to_smtp_data(raw):
    return re.sub(rb"(?m)^\.", b"..", to_crlf(raw).removesuffix(b"\r\n")) + b"\r\n.\r\n"


def submit_message(port, data, hello=b"EHLO", client=""):
    """Send one message on a new connection, as Postfix does to a proxy. Return whether it was accepted.

    `client` is an address to claim with XCLIENT.
    """
    xclient = [f"XCLIENT ADDR={client} NAME=client.example.org\r\n".encode()] if client else []
    envelope = b"MAIL FROM:<a@example.org>\r\n", b"RCPT TO:<b@example.net>\r\n"
    with socket.create_connection(("127.0.0.1", port), 120) as connection, connection.makefile("rb") as replies:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for piece in (b"", *xclient, hello + b" benchmark\r\n", *envelope, b"DATA\r\n", data):
            connection.sendall(piece)
            last = next((line for line in replies if line[3:4] != b"-"), b"")
            if not last.startswith((b"2", b"3")):
                return False
        connection.sendall(b"QUIT\r\n")
    return True


def run_smtp_sink(port, *options):
    """Run Postfix's smtp-sink, which accepts and discards all mail."""
    user = ("-u", "nobody") if os.geteuid() == 0 else ()
    return run_server([require_program("smtp-sink"), *options, *user, f"127.0.0.1:{port}", 1000], port)
