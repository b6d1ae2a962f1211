"""The base class of a client connection in any protocol: admission, buffered I/O, timeouts and orderly shutdown.

After the client disconnects or times out, reads and writes raise EOFError. Work in progress is never cancelled.
This replaces asyncio streams, whose overhead exceeds the cost of the proxy's own logic.
"""

import asyncio
import contextlib
import socket
import struct
import sys
import time
from typing import cast

from mailfilter.delivery.replies import LOCAL_ERROR, SHUTTING_DOWN, TIMED_OUT, Reply
from mailfilter.server.memory import MemoryReservation
from mailfilter.server.service import Service
from mailfilter.server.telemetry import log

# Reading pauses when this much input is buffered while a request is being processed.
MAX_READ_AHEAD_BYTES = 64 << 10
# The timeout counts down while waiting for the client, and this many received bytes add a second. Postfix has the same
# rule and value (smtpd_min_data_rate). Without it, an occasional byte would keep a connection open indefinitely.
MIN_BYTES_PER_SECOND = 500
# A reply resets the timeout, but at most this many times between two messages.
MAX_TIMEOUT_RESET_COUNT = 100
NO_DEADLINE = float("inf")


class Session(asyncio.Protocol):
    """A subclass implements `run_protocol`, and sets `is_busy` while a shutdown should wait for the connection."""

    is_busy = False

    def __init__(self, service: Service) -> None:
        self.service = service
        self.idle_timeout = service.settings.idle_timeout
        self.deadline = NO_DEADLINE
        self.read_buffer = bytearray()
        self._memory_reservation = MemoryReservation(service.counters, service.settings.memory_limit)
        self._seconds_left = self.idle_timeout
        self._timeout_reset_count = 0
        self.envelope_size = 0  # bytes stored besides the message, which `reserve_memory` adds
        self._waiter: asyncio.Future[None] | None = None
        self._has_replied = True
        self._is_reading_paused = self._at_eof = self._is_sending = False

    async def run_protocol(self) -> None:
        raise NotImplementedError

    def encode_closing_reply(self, reply: Reply) -> bytes:
        """Encode `reply` as the reason for disconnecting, or return b"" if the protocol has no such message."""
        return b""

    async def receive(self) -> bool:
        """Wait for more data in `read_buffer`. Return False once the client has half-closed the connection."""
        if self._at_eof:
            self._require_open()
            return False
        if self._is_reading_paused:
            self._is_reading_paused = False
            self._transport.resume_reading()
        if not self._has_replied:
            self._send_quick_ack()
        self._has_replied = False
        await self._wait_for_io()
        return True

    async def fill_buffer(self, size: int) -> None:
        while len(self.read_buffer) < size:
            if not await self.receive():
                raise EOFError

    async def skip_bytes(self, size: int) -> None:
        """Discard the next `size` bytes as they arrive."""
        while size > len(self.read_buffer):
            size -= len(self.read_buffer)
            self.read_buffer.clear()
            await self.fill_buffer(1)
        del self.read_buffer[:size]

    def reserve_memory(self, size: int) -> bool:
        """Set the reservation to `size` message bytes. On False no memory is available, and the caller drops them."""
        if size:
            self._timeout_reset_count = 0
        return self._memory_reservation.resize(self.envelope_size + size)

    async def send(self, data: bytes) -> None:
        """Write `data`, and wait until the transport's write buffer is empty."""
        self._require_open()
        self._timeout_reset_count += 1
        if self._timeout_reset_count <= MAX_TIMEOUT_RESET_COUNT:
            self._seconds_left = self.idle_timeout
        self._transport.write(data)
        self._has_replied = True
        while self._transport.get_write_buffer_size():
            self._transport.set_write_buffer_limits(0)
            self._is_sending = True
            await self._wait_for_io()
            self._is_sending = False
            self._require_open()

    async def drain_input(self) -> None:
        """Discard input for up to 5 s. Closing with unread data would reset the connection and lose the last reply."""
        self._transport.write_eof()
        self.idle_timeout, drain_deadline = 5, time.monotonic() + 5
        while time.monotonic() < drain_deadline and await self.receive():
            self.read_buffer.clear()

    def get_peer_uid(self) -> int | None:
        """Return the client's UID (SO_PEERCRED) on a Unix socket, or None on TCP."""
        if self.peer:
            return None
        self._require_open()
        credentials = self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("iII", credentials)[1])

    def disconnect(self, reply: Reply | None = None) -> None:
        transport = self._transport
        if not transport.is_closing():
            if transport.get_write_buffer_size():  # the client has stopped reading
                transport.abort()
            else:
                if reply and (closing_reply := self.encode_closing_reply(reply)):
                    with contextlib.suppress(RuntimeError):  # raised after `drain_input` has called `write_eof`
                        transport.write(closing_reply)
                if transport.get_write_buffer_size():
                    self.service.loop.call_later(1, transport.abort)
                transport.close()
        self.eof_received()

    def handle_fatal_error(self, error: Exception) -> None:
        if isinstance(error, EOFError):
            self.disconnect()
        else:
            self.service.report_fault("internal", log.describe_exception(error))
            self.disconnect(LOCAL_ERROR)

    def check_timeouts(self, now: float) -> None:
        """Disconnect on timeout or shutdown. The worker polls this, which is cheaper than a timer per read."""
        if now > self.deadline:
            self.disconnect(TIMED_OUT)
        elif self.service.is_stopping and not self.is_busy:
            self.disconnect(SHUTTING_DOWN)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = _get_peer_address(transport)
        if refusal := self.service.accept_connection(self, self.peer):
            self.disconnect(refusal)
        else:
            self._session_task = self.service.loop.create_task(self._run())

    def connection_lost(self, error: Exception | None) -> None:
        self.eof_received()

    def data_received(self, data: bytes) -> None:
        self.read_buffer += data
        if self._waiter and not self._is_sending:
            self._notify_waiter()
        elif len(self.read_buffer) > MAX_READ_AHEAD_BYTES:
            self._is_reading_paused = True
            self._transport.pause_reading()
        self._seconds_left += len(data) / MIN_BYTES_PER_SECOND

    def eof_received(self) -> bool:
        """Keep the transport open, so that a client that has half-closed still receives its replies."""
        self._at_eof = True
        self._notify_waiter()
        return True

    def pause_writing(self) -> None:
        """Override aiosmtpd's method with a no-op, because `send` does its own flow control."""

    def resume_writing(self) -> None:
        self._notify_waiter()

    async def _run(self) -> None:
        try:
            await self.run_protocol()
        except Exception as error:
            self.handle_fatal_error(error)
        finally:
            self.disconnect()
            self.read_buffer.clear()
            self._memory_reservation.resize(0)
            self.service.remove_connection(self)

    def _wait_for_io(self) -> asyncio.Future[None]:
        self.deadline = time.monotonic() + min(self._seconds_left, self.idle_timeout)
        self._waiter = self.service.loop.create_future()
        return self._waiter

    def _notify_waiter(self) -> None:
        if self._waiter:
            self._waiter.set_result(None)
            self._seconds_left = self.deadline - time.monotonic()
            self._waiter, self.deadline = None, NO_DEADLINE

    def _require_open(self) -> None:
        if self._transport.is_closing():
            raise EOFError

    def _send_quick_ack(self) -> None:
        """Acknowledge immediately. With Nagle's algorithm at the client, a delayed ACK stalls it for 40 ms."""
        if sys.platform == "linux" and self.peer:
            with contextlib.suppress(OSError):
                self._transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def _get_peer_address(transport: asyncio.BaseTransport) -> str:
    """Return the client's IP address, or "" on a Unix socket."""
    peer = transport.get_extra_info("peername")
    if isinstance(peer, tuple):
        return str(peer[0]).removeprefix("::ffff:")
    # After a TCP reset the peer address is unavailable, but the data already received can still be read.
    return "0.0.0.0" if isinstance(transport.get_extra_info("sockname"), tuple) else ""
