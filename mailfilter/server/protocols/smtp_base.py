"""Runs aiosmtpd's command loop over a Session. All uses of its private members are here, and its version is pinned.

Unlike the stock server, this reads DATA in bulk with no line length limit, refuses an overlong command immediately,
and replies 451 to an unexpected exception.
"""

import logging
import time
from typing import Any

import aiosmtpd.smtp

from mailfilter.concurrency.offload import run_offloaded
from mailfilter.delivery import replies
from mailfilter.delivery.replies import Reply
from mailfilter.delivery.smtp_client import HOST_NAME
from mailfilter.delivery.wire import DATA_TERMINATOR, decode_smtp_data
from mailfilter.server.protocols.session import Session

# RFC 5321 allows 512 bytes, plus more for extensions. Postfix accepts 2048.
MAX_COMMAND_LENGTH = 4096
SKIP_DATA_TIMEOUT = 60

# aiosmtpd would log client input, and it formats each line even when its logger is disabled.
logging.getLogger("mail.log").disabled = True
aiosmtpd.smtp.sanitized_log = lambda *_, **__: None


class SmtpBase(Session, aiosmtpd.smtp.SMTP):
    """A subclass lists its `verbs`, implements each as `smtp_VERB`, and sets its greeting text in `__ident__`."""

    verbs: frozenset[str]

    # The attributes that the loop needs from aiosmtpd's constructor, which is skipped to save 100 µs per connection.
    hostname = HOST_NAME.decode()
    enable_SMTPUTF8 = _tls_handshake_okay = True
    require_starttls = _enforce_call_limit = False
    command_size_limit = MAX_COMMAND_LENGTH
    session = aiosmtpd.smtp.Session(None)  # type: ignore[arg-type]
    _proxy_timeout = None

    async def run_protocol(self) -> None:
        self.transport = self._transport
        # The loop calls `_reader.readuntil` for each line and `_smtp_methods.get` for its handler.
        self._reader = self._smtp_methods = self  # type: ignore[assignment]
        try:
            await self._handle_client()
        finally:
            del self._reader, self._smtp_methods

    def encode_closing_reply(self, reply: Reply) -> bytes:
        return reply.text + b"\r\n"

    def disconnect(self, reply: Reply | None = None) -> None:
        self.transport = None  # ends the loop
        super().disconnect(reply)

    async def send_reply(self, reply: Reply) -> None:
        if reply.text.startswith(b"421"):  # RFC 5321, 3.8
            self.disconnect(reply)
        else:
            await self.send(reply.text + b"\r\n")

    async def read_data(self, max_size: int) -> bytes | Reply:
        """Return the message, or an error reply once it exceeds `max_size` or memory. Call `skip_data` after that."""
        buffer = self.read_buffer
        buffer[:0] = b"\r\n"
        search_offset = stuffed_dot_count = 0
        while True:
            end = buffer.find(DATA_TERMINATOR, search_offset)
            search_offset = max(len(buffer) - len(DATA_TERMINATOR), 0) if end < 0 else end
            # RFC 1870, 5: stuffed dots do not count toward the size.
            is_too_big = search_offset > max_size + stuffed_dot_count and search_offset > max_size + (
                stuffed_dot_count := buffer.count(b"\n..", 0, search_offset + 2)
            )
            if is_too_big or not self.reserve_memory(search_offset):
                del buffer[:search_offset]
                return replies.MESSAGE_TOO_BIG if is_too_big else replies.INSUFFICIENT_MEMORY
            if end >= 0:
                break
            await self.fill_buffer(len(buffer) + 1)
        data = bytes(memoryview(buffer)[: end + 2])
        del buffer[:end]
        raw = await run_offloaded(decode_smtp_data, data)
        if not self.reserve_memory(len(raw)):  # decoding expands each bare LF to CRLF
            return replies.INSUFFICIENT_MEMORY
        del buffer[: len(DATA_TERMINATOR)]
        return raw

    async def skip_data(self) -> None:
        skip_deadline = time.monotonic() + SKIP_DATA_TIMEOUT
        while (end := self.read_buffer.find(DATA_TERMINATOR)) < 0:
            if time.monotonic() > skip_deadline:
                raise EOFError
            del self.read_buffer[: -len(DATA_TERMINATOR)]
            await self.fill_buffer(len(self.read_buffer) + 1)
        del self.read_buffer[: end + len(DATA_TERMINATOR)]

    async def readuntil(self) -> bytes:
        buffer = self.read_buffer
        while (end := buffer.find(b"\n", 0, MAX_COMMAND_LENGTH)) < 0:
            if len(buffer) >= MAX_COMMAND_LENGTH:
                self.disconnect(replies.LINE_TOO_LONG)
            if not await self.receive():
                raise EOFError
        line = bytes(buffer[:end])
        del buffer[: end + 1]
        return line

    def get(self, verb: str) -> Any:
        return getattr(self, "smtp_" + verb) if verb in self.verbs else None

    async def push(self, status: str | bytes) -> None:
        await self.send((status if isinstance(status, bytes) else status.encode()) + b"\r\n")

    async def handle_exception(self, error: Exception) -> str:
        """Disconnect. The loop then passes the return value to `push`, which raises EOFError and ends the session."""
        self.handle_fatal_error(error)
        return ""

    def _reset_timeout(self, duration: float | None = None) -> None:
        """Disable aiosmtpd's timer, because `Session` enforces the timeouts."""
