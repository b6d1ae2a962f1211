"""Serves Prometheus metrics at /metrics and a health check at /health, in the model sync process. Makes no queries."""

import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from typing import Any, Protocol

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mailfilter.config.settings import Settings
from mailfilter.engine import Filter
from mailfilter.server.process.listeners import Listener
from mailfilter.server.service import is_allowed_peer
from mailfilter.server.telemetry.counters import (
    FAULT_KINDS,
    LATENCY_BUCKETS,
    OUTCOMES,
    PROTOCOLS,
    TRAINING_ACTIONS,
    VERDICTS,
    Counters,
)
from mailfilter.store.files import check_free_space
from mailfilter.store.outbound_usage import list_exceeded_logins
from mailfilter.store.quarantine.queries import QuarantineSummary

# A worker with no heartbeat for this long does not count as serving.
HEARTBEAT_TIMEOUT = 5.0


class SyncState(Protocol):
    engine: Filter
    problem: str
    quarantine_summary: QuarantineSummary | None


def serve_metrics(listener: Listener, settings: Settings, counters: Counters, sync_state: SyncState) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = _build_response(self.path.partition("?")[0], counters, sync_state)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_: Any) -> None:
            """Suppress the access log."""

    class Server(ThreadingHTTPServer):
        def verify_request(self, _: Any, peer: Any) -> bool:
            is_allowed = not isinstance(peer, tuple) or is_allowed_peer(peer[0].removeprefix("::ffff:"), settings)
            return is_allowed and threading.active_count() < 100

        def handle_error(self, *_: Any) -> None:
            """Ignore errors, such as a scraper that disconnects."""

    for socket in listener.sockets:
        server = Server(("", 0), Handler, bind_and_activate=False)
        server.socket.close()
        server.socket = socket
        threading.Thread(target=server.serve_forever, daemon=True).start()


def _build_response(path: str, counters: Counters, sync_state: SyncState) -> tuple[int, bytes]:
    if path in ("/", "/metrics"):
        return 200, generate_latest(_MetricsCollector(counters, sync_state))
    if path not in ("/health", "/healthz"):
        return 404, b"the valid paths are /metrics and /health\n"
    if not counters.count_live_workers(HEARTBEAT_TIMEOUT):
        return 503, b"no worker is serving\n"
    if counters.get_total("connections") >= sync_state.engine.settings.max_connections:
        return 503, b"max_connections is reached, so new mail is deferred\n"
    # Mail is delivered without the ledger or the model, so their errors must not fail the health check.
    problem = sync_state.problem or check_free_space(sync_state.engine.settings.home)
    return 200, b"ok\n" + (f"warning: {problem}\n".encode(errors="replace") if problem else b"")


class _MetricsCollector(Collector):
    def __init__(self, counters: Counters, sync_state: SyncState) -> None:
        self._counters = counters
        self._sync_state = sync_state

    def collect(self) -> Iterator[Metric]:
        counters = self._counters
        families = (
            (
                "messages",
                "Incoming messages scored",
                ["way", "verdict"],
                [(protocol, verdict) for protocol in PROTOCOLS for verdict in VERDICTS],
            ),
            ("outcomes", "Messages by outcome", ["outcome"], [(outcome,) for outcome in OUTCOMES]),
            ("faults", "Failures, and refusals at a limit", ["kind"], [(kind,) for kind in FAULT_KINDS]),
            ("taught", "Training requests handled", ["lesson"], [(action,) for action in TRAINING_ACTIONS]),
        )
        for name, description, labels, keys in families:
            family = CounterMetricFamily(f"mailfilter_{name}", description, labels=labels)
            for key in keys:
                family.add_metric(key, counters.get_total(name, *key))
            yield family
        yield CounterMetricFamily("mailfilter_outgoing", "Outgoing messages scored", counters.get_total("outgoing"))
        counts = accumulate(counters.get_total("bucket", bound) for bound in LATENCY_BUCKETS)
        yield HistogramMetricFamily(
            "mailfilter_message_seconds",
            "From the end of a message to our reply",
            buckets=list(zip(map(floatToGoString, LATENCY_BUCKETS), counts, strict=True)),
            sum_value=counters.get_total("seconds"),
        )
        exceeded_logins = GaugeMetricFamily(
            "mailfilter_outbound_limit_exceeded", "1 for each login that exceeded it in the last hour", labels=["login"]
        )
        for usage in list_exceeded_logins(self._sync_state.engine.settings.home, time.time()):
            exceeded_logins.add_metric([usage.login], 1)
        yield exceeded_logins
        for name, description, value in self._iter_gauges():
            yield GaugeMetricFamily(f"mailfilter_{name}", description, value)

    def _iter_gauges(self) -> Iterator[tuple[str, str, float]]:
        state = self._sync_state.engine.model_state()
        yield "workers", "Workers that are serving", self._counters.count_live_workers(HEARTBEAT_TIMEOUT)
        yield "connections", "Clients connected", self._counters.get_total("connections")
        yield "mail_memory_bytes", "Bytes of memory_limit in use", self._counters.get_total("memory")
        yield "model_ham", "Ham learned", state.ham
        yield "model_spam", "Spam learned", state.spam
        yield "model_fitted_timestamp_seconds", "When the model last changed", state.fitted
        yield "model_problem", "1 while the model cannot be read or brought up to date", bool(self._sync_state.problem)
        if summary := self._sync_state.quarantine_summary:
            yield "quarantine_messages", "Messages in the quarantine", summary.message_count
            yield "quarantine_bytes", "The quarantine's size", summary.total_bytes
            yield "quarantine_full", "1 while the quarantine is full, so spam is tagged and delivered", summary.is_full
