"""Runs mail transactions against the next hop, over pooled connections.

A connection returns to the pool only immediately after the next hop has accepted a message, so no transaction
inherits the state of another. Only MAIL is retried, when a pooled connection is stale. Any other failure raises
NextHopError or, from the DATA command on, becomes a 451 reply.
"""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from mailfilter.concurrency.offload import run_offloaded
from mailfilter.config.settings import Settings
from mailfilter.config.values import Address
from mailfilter.delivery.maildir import MaildirTransaction
from mailfilter.delivery.replies import COPY_FAILED, NEXT_HOP_FAILED, Reply
from mailfilter.delivery.smtp_client import NextHopError, SmtpClient
from mailfilter.delivery.wire import encode_smtp_data

# Short, because an idle connection occupies one of the mail server's processes.
POOL_IDLE_TIMEOUT = 2.0
MAX_MESSAGES_PER_CONNECTION = 100
STALE_CONNECTION_TIMEOUT = 5.0


class HopTransaction(Protocol):
    """One mail transaction at the next hop. `error_message` is set if `send_data` failed and generated a reply."""

    error_message: str
    extensions: dict[bytes, bytes]

    async def send_mail_command(self, command: bytes, xforward: Sequence[bytes] = ()) -> Reply: ...
    async def add_recipients(self, *commands: bytes) -> list[Reply]: ...
    async def send_data(self, raw: bytes) -> list[Reply]: ...
    def close(self) -> None: ...


class NextHop:
    def __init__(self, address: Address, timeout: float, warn: Callable[[str], None] = lambda _: None) -> None:
        self.warn = warn
        self.address = address
        self.timeout = timeout
        self._idle_clients: list[tuple[float, SmtpClient]] = []

    def create_transaction(self) -> HopTransaction:
        return MaildirTransaction(self.address.path) if self.address.scheme == "maildir" else _SmtpTransaction(self)

    async def get_extensions(self) -> dict[bytes, bytes]:
        """Return the next hop's current ESMTP extensions, opening a connection if none is idle."""
        if self.address.scheme == "maildir":
            return MaildirTransaction.extensions
        for _, client in reversed(self._idle_clients):
            if client.is_idle:
                return client.extensions
        client = await SmtpClient.open(self.address, min(self.timeout, 10))
        self.release_client(client)
        return client.extensions

    def acquire_client(self, xforward_attributes: frozenset[bytes]) -> SmtpClient | None:
        """Remove and return a pooled connection, or return None if none is suitable.

        The peer may retain XFORWARD attributes, so `xforward_attributes` must cover all that the connection has sent.
        """
        for index in reversed(range(len(self._idle_clients))):
            client = self._idle_clients[index][1]
            if client.is_idle and client.xforward_attributes <= xforward_attributes:
                return self._idle_clients.pop(index)[1]
        return None

    def release_client(self, client: SmtpClient) -> None:
        if client.is_idle and client.message_count < MAX_MESSAGES_PER_CONNECTION:
            self._idle_clients.append((time.monotonic(), client))
        else:
            client.close()

    def close_idle_clients(self, idle_timeout: float = POOL_IDLE_TIMEOUT) -> None:
        while self._idle_clients and self._idle_clients[0][0] <= time.monotonic() - idle_timeout:
            self._idle_clients.pop(0)[1].close()


class _SmtpTransaction:
    def __init__(self, hop: NextHop) -> None:
        self.error_message = ""
        self.extensions: dict[bytes, bytes] = {}
        self._next_hop = hop
        self._client: SmtpClient | None = None
        self._recipient_count = 0

    async def send_mail_command(self, command: bytes, xforward: Sequence[bytes] = ()) -> Reply:
        attribute_names = frozenset(
            attribute.partition(b"=")[0].upper() for line in xforward for attribute in line.split()[1:]
        )
        timeout = self._next_hop.timeout
        self._client = self._next_hop.acquire_client(attribute_names)
        if self._client:
            # A connection that has carried no message was just opened, so a rejection other than 421 is not staleness.
            is_reused, started_at = self._client.message_count > 0, time.monotonic()
            try:
                self._client.set_timeout(min(timeout / 2, STALE_CONNECTION_TIMEOUT))
                reply = await self._start_transaction(self._client, command, xforward, attribute_names)
                if reply.ok or not (is_reused or reply.code == 421):
                    return reply
            except NextHopError:
                pass
            self.close()
            timeout -= time.monotonic() - started_at
        self._client = await SmtpClient.open(self._next_hop.address, timeout)
        return await self._start_transaction(self._client, command, xforward, attribute_names)

    async def add_recipients(self, *commands: bytes) -> list[Reply]:
        assert self._client
        self._client.set_timeout(self._next_hop.timeout)
        replies = await self._client.send_commands(*commands)
        self._recipient_count += sum(reply.ok for reply in replies)
        return replies

    async def send_data(self, raw: bytes) -> list[Reply]:
        data = await run_offloaded(encode_smtp_data, raw)
        client, self._client = self._client, None
        assert client
        replies: list[Reply] = []
        try:
            client.set_timeout(self._next_hop.timeout)
            await client.send_data(data, self._recipient_count, replies)
        except NextHopError as error:
            self.error_message = str(error)
            replies += [NEXT_HOP_FAILED] * (self._recipient_count - len(replies))
        finally:
            if len(replies) < self._recipient_count or self.error_message:
                client.abort()
            elif all(reply.ok for reply in replies):
                self._next_hop.release_client(client)
            else:
                client.close()
        return replies

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None

    async def _start_transaction(
        self, client: SmtpClient, command: bytes, xforward: Sequence[bytes], attribute_names: frozenset[bytes]
    ) -> Reply:
        self.extensions = client.extensions
        if b"XFORWARD" not in client.extensions:
            xforward = ()
        elif xforward:
            client.xforward_attributes = attribute_names
        *xforward_replies, reply = await client.send_commands(*xforward, command)
        for xforward_reply in xforward_replies:
            if not xforward_reply.ok:
                self._next_hop.warn(f"the next hop refused XFORWARD: {xforward_reply}")
        return reply


def deliver_message(
    next_hop: Address, sender: bytes, recipients: Sequence[bytes], raw: bytes, timeout: float = Settings.relay_timeout
) -> list[Reply]:
    """Send one message and return a reply per recipient. A next-hop failure is a 451 reply that includes the cause.

    `sender` and `recipients` have no angle brackets. The call blocks for up to 4 * `timeout` seconds.
    """

    async def deliver() -> list[Reply]:
        hop = NextHop(next_hop, timeout)
        transaction = hop.create_transaction()
        try:
            command = build_mail_command(sender, recipients, raw, await hop.get_extensions())
            replies = await run_transaction(
                transaction, command, [build_rcpt_command(recipient) for recipient in recipients], raw
            )
        except NextHopError as error:
            replies, transaction.error_message = [NEXT_HOP_FAILED] * len(recipients), str(error)
        hop.close_idle_clients(0)
        failure_reply = Reply(f"451 4.4.1 {next_hop}: {transaction.error_message}".encode(errors="replace"))
        return [failure_reply if reply is NEXT_HOP_FAILED else reply for reply in replies]

    if re.search(rb"[\r\n\0]", b"".join([sender, *recipients])):
        return [Reply(b"501 5.1.3 An address contains a control character")] * len(recipients)
    return asyncio.run(deliver())


async def run_transaction(
    transaction: HopTransaction,
    mail_command: bytes,
    rcpt_commands: Sequence[bytes],
    raw: bytes,
    xforward: Sequence[bytes] = (),
    *,
    require_all: bool = False,
) -> list[Reply]:
    """Send MAIL, RCPT and DATA, close `transaction`, and return a reply for each of `rcpt_commands`.

    With `require_all`, one refused recipient defers the others, and the message is not sent.
    """
    try:
        reply = await transaction.send_mail_command(mail_command, xforward)
        if not reply.ok:
            return [reply] * len(rcpt_commands)
        replies = await transaction.add_recipients(*rcpt_commands)
        if require_all and not all(reply.ok for reply in replies):
            return [COPY_FAILED if reply.ok else reply for reply in replies]
        data_replies = iter(await transaction.send_data(raw) if any(reply.ok for reply in replies) else ())
        return [next(data_replies) if reply.ok else reply for reply in replies]
    finally:
        transaction.close()


def build_rcpt_command(recipient: bytes) -> bytes:
    return b"RCPT TO:<%s>" % recipient


def build_mail_command(sender: bytes, recipients: Sequence[bytes], raw: bytes, extensions: dict[bytes, bytes]) -> bytes:
    command = b"MAIL FROM:<%s>" % sender
    if b"8BITMIME" in extensions and not raw.isascii():
        command += b" BODY=8BITMIME"
    if b"SMTPUTF8" in extensions and not b"".join([sender, *recipients]).isascii():
        command += b" SMTPUTF8"
    return command
