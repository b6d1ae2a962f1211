"""Scoring while the PDF and image decoders are saturated. The decoder process is a mock that blocks."""

import asyncio
import threading
from functools import partial

import pytest

from mailfilter.concurrency.limited_process import CallResult
from mailfilter.config.loading import load_settings
from mailfilter.engine import Filter
from mailfilter.errors import OverloadedError
from mailfilter.message.envelope import Envelope
from mailfilter.message.media import decoder
from mailfilter.server import decoding_queues
from mailfilter.server.crashes import CrashMarkers
from mailfilter.server.decoding_queues import THREAD_COUNT
from mailfilter.server.scoring import MAX_BATCH_BYTES, ScoringScheduler
from tests.message.attachment_builders import make_message_with_attachment
from tests.support.commands import find_free_port, wait_until
from tests.support.daemon import Daemon

PDF_MESSAGE = make_message_with_attachment("a.pdf", b"%PDF-")
IMAGE_MESSAGE = make_message_with_attachment("a.png", b"\x89PNG\r\n")


class MockDecoder:
    """Records each call's module name in `calls`, and blocks those of `blocked_module` until `released` is set."""

    def __init__(self):
        self.calls, self.blocked_module, self.released = [], "pdf", threading.Event()

    def __call__(self, function_path, *_):
        self.calls.append(module := function_path.partition(":")[0].rpartition(".")[2])
        assert module != self.blocked_module or self.released.wait(60)
        return CallResult([], 0.0)

    async def wait_until_saturated(self):
        await asyncio.to_thread(wait_until, lambda: len(self.calls) == THREAD_COUNT)


@pytest.fixture
def mock_decoder(monkeypatch):
    monkeypatch.setattr(decoder, "run_limited", mock := MockDecoder())
    monkeypatch.setattr(decoding_queues, "IMAGE_QUEUE_TIMEOUT", 60)
    yield mock
    mock.released.set()


@pytest.mark.parametrize("padding_size", [0, MAX_BATCH_BYTES])
async def test_pdf_flood_delays_neither_text_nor_images(trained_filter, ham, mock_decoder, padding_size):
    decide = partial(ScoringScheduler(CrashMarkers(), print).decide, trained_filter, envelope=Envelope())
    padding = b" " * padding_size
    flood = asyncio.gather(*[decide(PDF_MESSAGE + padding) for _ in range(10)])
    ordinary = await asyncio.gather(decide(ham), decide(ham + padding), decide(IMAGE_MESSAGE + padding))
    assert [decision.reason for decision in ordinary] == ["model"] * 3
    assert "images" in mock_decoder.calls and not flood.done()
    mock_decoder.released.set()
    assert [decision.reason for decision in await flood] == ["model"] * 10
    assert mock_decoder.calls.count("pdf") == 10


async def test_image_is_skipped_and_reported_after_queue_timeout(trained_filter, mock_decoder, monkeypatch):
    mock_decoder.blocked_module, fault_kinds = "images", []
    scheduler = ScoringScheduler(CrashMarkers(), lambda kind, _: fault_kinds.append(kind))
    decide = partial(scheduler.decide, trained_filter, envelope=Envelope())
    flood = asyncio.gather(*[decide(IMAGE_MESSAGE) for _ in range(THREAD_COUNT)])
    await mock_decoder.wait_until_saturated()
    monkeypatch.setattr(decoding_queues, "IMAGE_QUEUE_TIMEOUT", 0)
    assert [(await decide(raw)).reason for raw in (IMAGE_MESSAGE, PDF_MESSAGE)] == ["model"] * 2
    assert (mock_decoder.calls[THREAD_COUNT:], fault_kinds) == (["pdf"], ["limit"])
    mock_decoder.released.set()
    await flood


async def test_pdf_is_never_scored_unread(trained_filter, home, mock_decoder, monkeypatch):
    scheduler = ScoringScheduler(CrashMarkers(), print)
    decide = partial(scheduler.decide, trained_filter, PDF_MESSAGE)
    flood = [asyncio.create_task(decide(Envelope())) for _ in range(THREAD_COUNT)]
    await mock_decoder.wait_until_saturated()
    monkeypatch.setattr(decoding_queues, "PDF_QUEUE_TIMEOUT", 0)
    spamd_request = asyncio.create_task(decide(Envelope(can_divert=False)))
    with pytest.raises(OverloadedError):
        await decide(Envelope())
    # Parsing precedes the first query, so the resolver is never contacted.
    settings = load_settings(
        home, flags={"dns_resolver": f"127.0.0.1:{find_free_port()}", "domain_blocklists": "domain.test"}
    )
    with pytest.raises(OverloadedError):
        await scheduler.verify(Filter(settings=settings), PDF_MESSAGE, Envelope())
    mock_decoder.released.set()
    await asyncio.gather(spamd_request, *flood)
    assert mock_decoder.calls == ["pdf"] * (THREAD_COUNT + 1)


def test_daemon_defers_pdf_after_queue_timeout(hop, ham, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from concurrent.futures import Future\n"
        "from mailfilter.server import decoding_queues\n"
        "class SaturatedExecutor(decoding_queues.ThreadPoolExecutor):\n"
        "    def submit(self, _): return Future()\n"
        "decoding_queues.ThreadPoolExecutor, decoding_queues.PDF_QUEUE_TIMEOUT = SaturatedExecutor, 0\n"
    )
    with Daemon("--relay", hop.address, env={"PYTHONPATH": tmp_path}) as daemon:
        assert [daemon.send(raw)[:3] for raw in (PDF_MESSAGE, IMAGE_MESSAGE, ham)] == ["451", "250", "250"]
        daemon.wait_for_log_line("the PDF and image decoders are overloaded")
    assert len(hop.messages) == 2
