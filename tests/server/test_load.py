"""Isolation between clients and messages: memory limits, timeouts, scheduling and worker crashes."""

import asyncio
import errno
import os
import select
import threading
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter.engine import Filter
from mailfilter.errors import TemporaryError
from mailfilter.message.envelope import Envelope
from mailfilter.server import background
from mailfilter.server.crashes import CrashMarkers, compute_cell_index
from mailfilter.server.memory import MAX_SMALL_MESSAGE_SIZE, MESSAGE_COPY_COUNT, MemoryReservation
from mailfilter.server.process.model_sync import ModelSync
from mailfilter.server.scoring import MAX_BATCH_BYTES, ScoringScheduler
from mailfilter.server.telemetry.counters import Counters
from mailfilter.store.daemon_lock import is_daemon_running
from mailfilter.store.files import translate_os_errors
from tests.server.test_daemon import fetch_metrics_path, get_metric, send_and_get_verdict
from tests.server.test_milter import MilterClient
from tests.support.commands import wait_until
from tests.support.daemon import Daemon, SmtpClient, connect, send_spamd_request
from tests.support.mail import make_sample

MAX_LENGTH_LINE = b"x" * 998 + b"\r\n"
# A sitecustomize module, so that it also applies to the interpreters that the daemon spawns.
CRASH_INJECTION_SCRIPT = """
import os
from mailfilter.message.parsing import MessageParser

original_init = MessageParser.__init__

def init_or_crash(self, raw, *args):
    if b"CRASH" in raw:
        os.kill(os.getpid(), 9)
    original_init(self, raw, *args)

MessageParser.__init__ = init_or_crash
"""


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 40 * MAX_SMALL_MESSAGE_SIZE)), max_size=60))
def test_reservations_respect_limit_and_admit_small_or_single_large_message(steps):
    counters, limit, sizes = Counters(), 100 * MAX_SMALL_MESSAGE_SIZE, [0] * 6
    reservations = [MemoryReservation(counters, limit) for _ in sizes]
    for index, size in steps:
        is_only_large = all(other_size <= MAX_SMALL_MESSAGE_SIZE for other_size in sizes[:index] + sizes[index + 1 :])
        granted, grew = reservations[index].resize(size), size > sizes[index]
        sizes[index] = size if granted else 0
        assert granted or not (is_only_large or size <= MAX_SMALL_MESSAGE_SIZE)
        assert counters.get_total("memory") == MESSAGE_COPY_COUNT * sum(sizes)
        if granted and grew and size > MAX_SMALL_MESSAGE_SIZE and not is_only_large:
            assert MESSAGE_COPY_COUNT * sum(sizes) <= limit


def test_memory_limit_defers_large_mail_on_all_workers_and_accepts_small_mail(hop, ham):
    large = ham + MAX_LENGTH_LINE * 2000
    flags = ("--relay", hop.address, "--memory-limit", "20MB")
    with (
        Daemon(*flags, protocols="smtp lmtp milter spamd metrics", workers=2) as daemon,
        daemon.connect() as large_sender,
    ):
        large_sender.begin_transaction()
        large_sender.socket.sendall(MAX_LENGTH_LINE * 4000)
        wait_until(lambda: get_metric(daemon, "mail_memory_bytes") > MESSAGE_COPY_COUNT * 3_990_000)
        with daemon.connect("lmtp") as client:
            assert [client.send(large, recipients="ab")[:9], client.read_reply()[:9]] == ["452 4.3.1"] * 2
            assert client.send(ham).startswith("250")
        assert daemon.send(large).startswith("452")
        port = daemon.ports["spamd"]
        assert send_spamd_request(port, "CHECK", large)[0].startswith("SPAMD/1.0 75 ")
        assert send_spamd_request(port, "CHECK", zlib.compress(large), "Compress: zlib\r\n")[0].startswith(
            "SPAMD/1.0 75 "
        )
        assert "EX_OK" in send_spamd_request(port, "CHECK", ham)[0]
        mail_server = MilterClient(daemon)
        assert mail_server.send_message(large.decode())[-1].startswith(b"y452 ")
        assert mail_server.send_message("", [(b"A", b" " + MAX_LENGTH_LINE[:-2])] * 2000)[-1].startswith(b"y452 ")
        assert mail_server.send_message("small")[-1] == b"c"
        daemon.wait_for_log_line("memory_limit")
        assert large_sender.send_command(".").startswith("250")
        assert daemon.send(large).startswith("250")
        assert send_spamd_request(port, "PROCESS", zlib.compress(large), "Compress: zlib\r\n")[1].endswith(large)
        wait_until(lambda: get_metric(daemon, "mail_memory_bytes") == 0)
    assert [len(message.raw) // 1_000_000 for message in hop.messages] == [0, 4, 2]


def test_slow_clients_time_out_and_health_reports_connection_limit(hop, home):
    flags = ("--relay", hop.address, "--idle-timeout", "1", "--max-connections", "4")
    with Daemon(*flags, protocols="smtp spamd metrics") as daemon:
        in_command, in_data, steady = (daemon.connect() for _ in range(3))
        in_data.begin_transaction()
        steady.begin_transaction()
        slow_sockets = [in_command.socket, in_data.socket, connect(daemon.ports["spamd"])]
        wait_until(lambda: fetch_metrics_path(daemon, "/health")[0] == 503)
        assert "max_connections" in fetch_metrics_path(daemon, "/health")[1]
        assert SmtpClient(daemon.ports["smtp"]).banner.startswith("421")
        assert is_daemon_running(home)
        for _ in range(100):
            steady.socket.sendall(MAX_LENGTH_LINE)
            dropped = select.select(slow_sockets, [], [], 0.1)[0]
            if not (slow_sockets := [slow_socket for slow_socket in slow_sockets if slow_socket not in dropped]):
                break
            for slow_socket in slow_sockets:
                slow_socket.send(b"N")
        assert not slow_sockets
        assert steady.send_command(".").startswith("250")
        wait_until(lambda: fetch_metrics_path(daemon, "/health")[0] == 200)


def test_scheduler_prioritizes_small_messages_and_bounds_batch_size(home, ham):
    class RecordingFilter(Filter):
        def decide_many(self, mail):
            batches.append([len(raw) for raw, _ in mail])
            return super().decide_many(mail)

    async def score():
        scheduler, engine = ScoringScheduler(CrashMarkers(), print), RecordingFilter(home)
        await asyncio.gather(
            *(scheduler.decide(engine, raw, Envelope(), 1) for raw in [ham + MAX_LENGTH_LINE * 100] * 9 + [ham])
        )

    batches = []
    asyncio.run(score())
    assert batches[0][0] == len(ham)
    assert sum(map(len, batches)) == 10
    assert max(map(sum, batches)) <= MAX_BATCH_BYTES


def test_message_that_crashed_worker_is_delivered_as_unsure_on_retry(hop, ham, home, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CRASH_INJECTION_SCRIPT)
    crashing_message = ham + b"CRASH\r\n"
    with Daemon("--relay", hop.address, env={"PYTHONPATH": tmp_path}) as daemon:
        assert daemon.send(b"Received: first\r\n" + crashing_message) == ""
        for _ in range(2):
            verdict = send_and_get_verdict(daemon, hop, b"Received: again\r\n" + crashing_message)
            assert verdict == "unsure; reason=error; cause=reading this message crashes the filter"
        response = send_spamd_request(
            home / "daemon.sock", "TELL", crashing_message, "Message-class: spam\r\nSet: local\r\n"
        )
        assert response[0].startswith("SPAMD/1.0 74 ")
        assert daemon.log.count("starting another") == 1
    assert hop.messages[0].raw.endswith(crashing_message)


def test_harmless_suspect_message_is_scored_and_its_marker_cleared(trained_filter):
    async def score():
        return await ScoringScheduler(crash_markers, print).decide(trained_filter, spam, Envelope())

    crash_markers, spam = CrashMarkers(), make_sample(999, spam=True)
    if not (pid := os.fork()):
        crash_markers.mark(compute_cell_index(spam))
        os._exit(0)
    os.waitpid(pid, 0)
    assert crash_markers.is_suspect(compute_cell_index(spam))
    assert asyncio.run(score()).verdict == "spam"
    assert not crash_markers.is_suspect(compute_cell_index(spam))


@pytest.mark.parametrize(("error_number", "attempt_count"), [(errno.ENOSPC, 1), (errno.EIO, 17)])
def test_model_sync_backs_off_and_resumes_once_space_is_freed(home, monkeypatch, error_number, attempt_count):
    class FailingFilter(Filter):
        def sync(self, *_, **__):
            attempts.append(error_number)
            with translate_os_errors("write", home):
                raise OSError(error_number, os.strerror(error_number))

    attempts, sync = [], ModelSync(FailingFilter(home), Counters())
    for tick in range(240):
        sync.sync_if_due(tick / 4)
    assert len(attempts) == attempt_count
    monkeypatch.setattr(sync, "_get_free_bytes", lambda: 1 << 60)
    sync.sync_if_due(59.9)
    assert len(attempts) == attempt_count + (error_number == errno.ENOSPC)


def test_background_writer_bounds_queue_during_outage_and_flushes_afterwards(monkeypatch):
    def write(items):
        if not recovered.is_set():
            failed.set()
            raise TemporaryError("database unavailable")
        written.extend(items)

    monkeypatch.setattr(background, "FLUSH_SECONDS", 0.01)
    recovered, failed, written = threading.Event(), threading.Event(), []
    writer = background.BackgroundWriter("numbers", write)
    assert [writer.add(number, background.MAX_PENDING_BYTES // 3) for number in range(6)] == [True] * 4 + [False] * 2
    assert failed.wait(30)
    recovered.set()
    writer.close(30)
    assert written == [0, 1, 2, 3]
