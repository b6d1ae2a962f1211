"""Sends each user a digest of their newly quarantined messages, listing each message once.

Messages are marked as notified only after the next hop accepts the digest, so a failure or a kill leaves them for the
next run. A kill between those two steps sends that digest twice rather than losing it. A rejection is returned with
its digest. Any other failure raises MailfilterError.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from mailfilter.app.link import get_web_url, load_or_create_signer
from mailfilter.app.quarantine import list_unnotified_messages
from mailfilter.config.settings import Settings
from mailfilter.delivery.next_hop import NextHop, build_mail_command, build_rcpt_command, run_transaction
from mailfilter.delivery.replies import Reply
from mailfilter.delivery.smtp_client import NextHopError
from mailfilter.engine import Filter
from mailfilter.errors import ConfigError, TemporaryError
from mailfilter.policy.digest_recipients import can_receive_digest, describe_unreachable_recipients
from mailfilter.store.digest_lock import acquire_digest_lock
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.rows import QuarantinedMessage

# Digests are marked as self-sent in batches, since each call is a transaction.
_MAX_BATCH_COUNT = 5000
_MAX_BATCH_BYTES = 32 << 20
# The next hop may route a digest through a daemon on another host, which polls for self-sent marks twice a second.
_REPLICATION_DELAY_SECONDS = 1.5


class Digest(NamedTuple):
    """`address` is lowercase. `messages` are sorted by ascending score."""

    address: str
    messages: list[QuarantinedMessage]


class SentDigest(NamedTuple):
    """`message_count` is the number of messages listed. `reply` is the next hop's, and may be a rejection."""

    address: str
    message_count: int
    reply: Reply


class _PreparedDigest(NamedTuple):
    address: str
    recipient: bytes
    quarantine_ids: list[str]
    raw: bytes


# Builds the raw message from a digest and its sign-in link.
type DigestComposer = Callable[[Digest, str], bytes]


def iter_due_digests(settings: Settings) -> Iterator[Digest]:
    """Yield the digests that `send_digests` would send now, without changing any state."""
    _require_local_domains(settings)
    with Quarantine(settings).begin_batch() as quarantine:
        yield from _iter_due_digests(quarantine, settings)


def check_unreachable_recipients(settings: Settings) -> str:
    """Return a warning that names the recipients of quarantined mail who get no digest, or ""."""
    return describe_unreachable_recipients(Quarantine(settings).list_unnotified_recipients(), settings)


def send_digests(engine: Filter, compose: DigestComposer) -> Iterator[SentDigest]:
    settings = engine.settings
    _require_local_domains(settings)
    url, signer = get_web_url(settings), load_or_create_signer(settings)
    with (
        acquire_digest_lock(settings) as renew_lock,
        Quarantine(settings).begin_batch() as quarantine,
        closing(_DigestSender(settings)) as sender,
    ):
        prepared_digests = (
            _PreparedDigest(
                digest.address,
                digest.messages[0].recipients[0],
                [message.id for message in digest.messages],
                compose(digest, signer.create_link(url, digest.address)),
            )
            for digest in _iter_due_digests(quarantine, settings)
        )
        while batch := _take_batch(prepared_digests):
            _mark_self_sent(engine, *(prepared_digest.raw for prepared_digest in batch))
            for prepared_digest in batch:
                renew_lock()
                try:
                    reply = sender.send(prepared_digest.recipient, prepared_digest.raw)
                except TemporaryError as error:
                    raise TemporaryError(f"{error}; the remaining digests wait for the next run") from None
                if reply.ok:
                    quarantine.set_notified(prepared_digest.recipient, prepared_digest.quarantine_ids)
                yield SentDigest(prepared_digest.address, len(prepared_digest.quarantine_ids), reply)


def send_own_message(engine: Filter, recipient: bytes, raw: bytes) -> Reply:
    """Send `raw` as a digest is sent: it passes the filter, and cannot bounce."""
    _mark_self_sent(engine, raw)
    with closing(_DigestSender(engine.settings)) as sender:
        return sender.send(recipient, raw)


def _mark_self_sent(engine: Filter, *raws: bytes) -> None:
    engine.mark_self_sent(*raws)
    if engine.settings.database:
        time.sleep(_REPLICATION_DELAY_SECONDS)


def _require_local_domains(settings: Settings) -> None:
    if not settings.local_domains:
        raise ConfigError("digests go only to the site's own domains, so set local_domains")


def _iter_due_digests(quarantine: Quarantine, settings: Settings) -> Iterator[Digest]:
    for recipient in quarantine.list_unnotified_recipients():
        if can_receive_digest(recipient, settings) and (messages := list_unnotified_messages(quarantine, recipient)):
            yield Digest(recipient.decode(), messages)


def _take_batch(digests: Iterator[_PreparedDigest]) -> list[_PreparedDigest]:
    batch, batch_bytes = [], 0
    for digest in digests:
        batch.append(digest)
        batch_bytes += len(digest.raw)
        if len(batch) == _MAX_BATCH_COUNT or batch_bytes > _MAX_BATCH_BYTES:
            break
    return batch


class _DigestSender:
    """Sends messages sequentially over one connection, so that none can bounce.

    A `digest_relay` that supports DSN gets NOTIFY=NEVER and the From address as the sender, which SPF and DKIM signers
    can match to the domain. Any other next hop gets the null sender.
    """

    def __init__(self, settings: Settings) -> None:
        self._next_hop = NextHop(settings.digest_relay or settings.relay, settings.relay_timeout)
        self._has_digest_relay = settings.digest_relay is not None
        self._runner = asyncio.Runner()

    def send(self, recipient: bytes, raw: bytes) -> Reply:
        try:
            return self._runner.run(self._send(recipient, raw))
        except NextHopError as error:
            raise TemporaryError(f"{self._next_hop.address}: {error}") from None

    def close(self) -> None:
        self._next_hop.close_idle_clients(0)
        self._runner.close()

    async def _send(self, recipient: bytes, raw: bytes) -> Reply:
        extensions = await self._next_hop.get_extensions()
        sender, rcpt_command = b"", build_rcpt_command(recipient)
        if self._has_digest_relay and b"DSN" in extensions:
            sender, rcpt_command = b"postmaster@" + recipient.rpartition(b"@")[2], rcpt_command + b" NOTIFY=NEVER"
        mail_command = build_mail_command(sender, [recipient], raw, extensions)
        [reply] = await run_transaction(self._next_hop.create_transaction(), mail_command, [rcpt_command], raw)
        return reply
