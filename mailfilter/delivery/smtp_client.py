"""One SMTP or LMTP connection to the next hop. Commands, message data and replies are passed through unmodified.

A malformed or unsolicited reply raises NextHopError, as does waiting past the deadline from `set_timeout`.
The connection is unusable afterwards.
"""

import asyncio
import os
import re
import socket
from collections import deque
from itertools import batched
from typing import cast

from mailfilter.config.sockets import ShortSocketPath
from mailfilter.config.values import Address
from mailfilter.delivery.replies import Reply
from mailfilter.errors import TemporaryError

MAX_REPLY_LENGTH = 65_536
HOST_NAME = socket.gethostname().encode("ascii", "ignore") or b"localhost"
# Included in the daemon's greeting, so that it detects a mail loop through a forwarded port.
GREETING_SIGNATURE = b"mailfilter " + os.urandom(4).hex().encode()

_DEADLINE_CHECK_INTERVAL = 0.1
_REPLY_LINE_PATTERN = re.compile(rb"[2-5]\d\d(?:([ -])[^\r\n]*+)?\r?\n")


class NextHopError(TemporaryError):
    """The next hop is unreachable, closed the connection, or violated the protocol."""


class SmtpClient(asyncio.Protocol):
    """`extensions` maps each EHLO keyword to its line. `xforward_attributes` names the XFORWARD attributes sent."""

    def __init__(self, lmtp: bool) -> None:
        self.is_lmtp = lmtp
        self.extensions: dict[bytes, bytes] = {}
        self.xforward_attributes: frozenset[bytes] = frozenset()
        self.message_count = 0
        self._transport: asyncio.Transport
        self._read_buffer = b""
        self._reply_lines: list[bytes] = []
        self._replies: deque[Reply] = deque()
        self._received_bytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self._error_message = ""
        self._loop = asyncio.get_running_loop()
        self._deadline = 0.0
        self._deadline_timer: asyncio.TimerHandle | None = None

    @classmethod
    async def open(cls, address: Address, timeout: float) -> SmtpClient:
        """Connect and complete the handshake. The deadline set from `timeout` stays in effect for later commands."""
        client = cls(address.scheme == "lmtp")
        client.set_timeout(timeout)
        try:
            async with asyncio.timeout(timeout):
                if address.path:
                    with ShortSocketPath(address.path) as path:
                        await client._loop.create_unix_connection(lambda: client, path)
                else:
                    await client._loop.create_connection(lambda: client, address.host, address.port)
        except (OSError, UnicodeError) as error:
            raise NextHopError(
                f"cannot connect: {getattr(error, 'strerror', None) or str(error) or 'timed out'}"
            ) from None
        try:
            await client._run_handshake()
        except BaseException:
            client.abort()
            raise
        return client

    @property
    def is_idle(self) -> bool:
        """Whether the connection is open and has no unsolicited input."""
        return not (self._error_message or self._replies or self._reply_lines or self._read_buffer)

    def set_timeout(self, timeout: float) -> None:
        self._deadline = self._loop.time() + timeout

    async def send_commands(self, *commands: bytes) -> list[Reply]:
        """Send `commands` and return a reply for each, with pipelining (RFC 2920) if the next hop supports it."""
        batch_size = 50 if b"PIPELINING" in self.extensions else 1
        replies = []
        for batch in batched(commands, batch_size, strict=False):
            self._write(b"\r\n".join(batch) + b"\r\n")
            for _ in batch:
                replies.append(await self._read_reply())
        return replies

    async def send_data(self, data: bytes, recipient_count: int, replies: list[Reply]) -> None:
        """Send DATA and `data`. Append each recipient's reply to `replies` on arrival, so an exception loses none."""
        self._write(b"DATA\r\n")
        reply = await self._read_reply(final=False)
        if reply.code >= 400:
            self._error_message = "refused DATA"
            replies += [reply] * recipient_count
            return
        if reply.code != 354:
            raise NextHopError(f"replied to DATA with {reply}")
        self._write(data)
        self.message_count += 1
        while len(replies) < recipient_count:
            replies += [await self._read_reply()] * (1 if self.is_lmtp else recipient_count)
        if self._transport.get_write_buffer_size():
            self._error_message = "replied before the end of the message"

    def close(self) -> None:
        """Send QUIT if idle, and otherwise abort. QUIT also ends an open transaction (RFC 5321, 4.1.1.10)."""
        if self.is_idle and not self._transport.is_closing():
            self._transport.write(b"QUIT\r\n")
            self._transport.close()
            self._error_message = "closed"
        else:
            self.abort()

    def abort(self) -> None:
        self._fail("closed")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail("closed the connection")

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._received_bytes > 16 * MAX_REPLY_LENGTH:
            return self._fail("sent a reply that exceeds the length limit")
        data = self._read_buffer + data
        offset = 0
        while line := _REPLY_LINE_PATTERN.match(data, offset):
            offset = line.end()
            self._reply_lines.append(line[0].rstrip(b"\r\n"))
            if line[1] != b"-":
                self._replies.append(Reply(b"\r\n".join(self._reply_lines)))
                self._reply_lines.clear()
        self._read_buffer = data[offset:]
        if b"\n" in self._read_buffer or len(self._read_buffer) > MAX_REPLY_LENGTH:
            self._fail(f"sent a malformed reply: {self._read_buffer[:60]!r}")
        elif self._replies:
            self._notify_waiter()
        return None

    async def _run_handshake(self) -> None:
        reply = await self._read_reply()
        if GREETING_SIGNATURE in reply.text:
            raise NextHopError("loops back to this daemon; set relay to the mail server's own port")
        if reply.code != 220:
            raise NextHopError(f"greeted with {reply}")
        [reply] = await self.send_commands((b"LHLO " if self.is_lmtp else b"EHLO ") + HOST_NAME)
        if reply.ok:
            lines = (line[4:].strip() for line in reply.text.split(b"\r\n")[1:])
            self.extensions = {line.split()[0].upper(): line for line in lines if line}
        elif reply.code >= 500 and not self.is_lmtp:
            [reply] = await self.send_commands(b"HELO " + HOST_NAME)
        if not reply.ok:
            raise NextHopError(f"rejected the handshake with {reply}; check whether relay should specify LMTP or SMTP")

    def _write(self, data: bytes) -> None:
        if not self.is_idle or self._transport.is_closing():
            if self._replies:
                raise NextHopError(f"sent an unsolicited reply: {self._replies[0]}")
            raise NextHopError(self._error_message or "closed the connection")
        self._received_bytes = 0
        self._transport.write(data)

    async def _read_reply(self, final: bool = True) -> Reply:
        while not self._replies:
            if self._error_message:
                raise NextHopError(self._error_message)
            self._deadline_timer = self._deadline_timer or self._loop.call_later(
                _DEADLINE_CHECK_INTERVAL, self._check_deadline
            )
            self._waiter = self._loop.create_future()
            await self._waiter
        reply = self._replies.popleft()
        if final and reply.text.startswith(b"3"):
            raise NextHopError(f"sent an intermediate reply instead of a final one: {reply}")
        return reply

    def _check_deadline(self) -> None:
        """Fail a pending read if the deadline has passed. Polling is cheaper than a timer per command."""
        self._deadline_timer = None
        if self._waiter and not self._waiter.done():
            if self._loop.time() < self._deadline:
                self._deadline_timer = self._loop.call_later(_DEADLINE_CHECK_INTERVAL, self._check_deadline)
            else:
                self._fail("timed out")

    def _fail(self, error_message: str) -> None:
        self._error_message = self._error_message or error_message
        self._transport.abort()
        self._notify_waiter()

    def _notify_waiter(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
