"""The only DNS client: concurrent queries with a deadline, and a cache that is bounded in bytes.

A timeout or a server failure raises DnsError, and is not cached. A name that does not exist has no records.
"""

import asyncio
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from typing import Any, Literal

import dns.asyncresolver
import dns.exception
import dns.message
import dns.name
import dns.nameserver
import dns.rdatatype
import dns.resolver

from mailfilter.config.settings import Settings

MAX_CACHE_BYTES = 8 << 20
MAX_TTL_SECONDS = 86_400
# Each pending query has a socket. Further queries fail, so that the mail's own connections keep their descriptors.
MAX_PENDING_QUERY_COUNT = 768
# A query is retransmitted after this fraction of `dns_timeout`.
_RETRANSMIT_FRACTION = 2 / 3
_EDNS_PAYLOAD_BYTES = 1232
_ENTRY_OVERHEAD_BYTES, _RECORD_OVERHEAD_BYTES = 400, 50

type RecordType = Literal["A", "AAAA", "MX", "PTR", "TXT"]
# An address, a host name, or the concatenated strings of a TXT record decoded as Latin-1.
type Records = tuple[str, ...]
type Question = tuple[str, RecordType]


class DnsError(Exception):
    """The answer is unknown. The message never contains the queried name, which may include an access key."""


class RecordCache:
    """A thread-safe LRU cache whose entries expire."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._entries: OrderedDict[Question, tuple[Records, float, int]] = OrderedDict()
        self._free_bytes = max_bytes
        self._lock = threading.Lock()

    def get(self, question: Question) -> Records | None:
        with self._lock:
            records, expires_at, _ = self._entries.get(question, ((), 0.0, 0))
            if expires_at <= time.monotonic():
                return None
            self._entries.move_to_end(question)
            return records

    def put(self, question: Question, records: Records, ttl_seconds: float) -> None:
        size = _ENTRY_OVERHEAD_BYTES + len(question[0]) + sum(_RECORD_OVERHEAD_BYTES + len(text) for text in records)
        with self._lock:
            self._free_bytes += self._entries.pop(question, ((), 0.0, 0))[2] - size
            self._entries[question] = records, time.monotonic() + min(ttl_seconds, MAX_TTL_SECONDS), size
            while self._free_bytes < 0:
                self._free_bytes += self._entries.popitem(last=False)[1][2]


class Resolver:
    """Queries the server at `address`, a value of `dns_resolver`. Threads and event loops may share an instance."""

    def __init__(self, address: str, timeout: float) -> None:
        self.cache = RecordCache()
        self._address, self._timeout = address, timeout
        self._client: dns.asyncresolver.Resolver | None = None
        self._host_lookup: tuple[threading.Thread, Future[dns.asyncresolver.Resolver]] | None = None
        self._pending: dict[tuple[asyncio.AbstractEventLoop, Question], asyncio.Task[Records | str]] = {}

    def start_query(self, question: Question, min_ttl_seconds: float) -> asyncio.Task[Records | str]:
        """Return a task for the records or an error message. Concurrent callers share one task for each `question`."""
        key = asyncio.get_running_loop(), question
        if not (task := self._pending.get(key)):
            if len(self._pending) >= MAX_PENDING_QUERY_COUNT:
                raise DnsError(f"more than {MAX_PENDING_QUERY_COUNT} queries are pending")
            task = self._pending[key] = asyncio.create_task(self._fetch_records(question, min_ttl_seconds))
            task.add_done_callback(lambda _: self._pending.pop(key))
        return task

    async def _fetch_records(self, question: Question, min_ttl_seconds: float) -> Records | str:
        try:
            name = dns.name.Name([*question[0].encode("ascii").split(b"."), b""])
        except UnicodeError, dns.exception.DNSException:
            return ()  # an invalid name cannot exist
        try:
            self._client = client = self._client or await self._create_client()
            answer = await client.resolve(name, question[1], search=False, raise_on_no_answer=False)
            records, response = tuple(map(_format_record, answer.rrset or ())), answer.response
        except dns.resolver.NXDOMAIN as error:
            records, response = (), error.response(name)  # type: ignore[no-untyped-call]
        except dns.exception.Timeout:
            self._client = None  # the server's address may have changed
            return "the query timed out"
        except dns.exception.DNSException, OSError, UnicodeError:
            self._client = None
            return "the query was refused or failed"
        assert isinstance(response, dns.message.QueryMessage)
        # A negative answer has a TTL only if it includes an SOA record (RFC 2308, 5).
        has_ttl = records or any(rrset.rdtype == dns.rdatatype.SOA for rrset in response.authority)
        if ttl_seconds := max(response.resolve_chaining().minimum_ttl if has_ttl else 0, min_ttl_seconds):
            self.cache.put(question, records, ttl_seconds)
        return records

    async def _create_client(self) -> dns.asyncresolver.Resolver:
        if self._address == "system":
            return self._build_client([])
        host = self._address.rpartition(":")[0].strip("[]")
        with suppress(ValueError):
            return self._build_client([str(ip_address(host))])
        # `getaddrinfo` cannot be cancelled, and asyncio joins its executor, so all queries share one daemon thread.
        if not (self._host_lookup and self._host_lookup[0].is_alive()):
            future: Future[dns.asyncresolver.Resolver] = Future()
            future.set_running_or_notify_cancel()  # a query's timeout must not cancel it for the others
            thread = threading.Thread(target=self._resolve_host, args=(host, future), daemon=True)
            thread.start()
            self._host_lookup = thread, future
        return await asyncio.wait_for(asyncio.wrap_future(self._host_lookup[1]), self._timeout)

    def _resolve_host(self, host: str, future: Future[dns.asyncresolver.Resolver]) -> None:
        """Set the result of `future` to a client for `host`, and keep that client even if every query has timed out."""
        try:
            entries = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM))  # IPv4 first
            self._client = client = self._build_client([str(entry[4][0]) for entry in entries])
            future.set_result(client)
        except (OSError, UnicodeError) as error:
            future.set_exception(error)

    def _build_client(self, addresses: list[str]) -> dns.asyncresolver.Resolver:
        """Return a client for `addresses`, or for the system's servers if it is empty."""
        client = dns.asyncresolver.Resolver(configure=not addresses)
        if addresses:
            port = int(self._address.rpartition(":")[2])
            client.nameservers = [dns.nameserver.Do53Nameserver(address, port) for address in addresses]
        client.timeout, client.lifetime = self._timeout * _RETRANSMIT_FRACTION, self._timeout
        client.use_edns(0, payload=_EDNS_PAYLOAD_BYTES)
        return client


class QuerySession:
    """The queries for one message, which share a deadline `dns_timeout` seconds after construction."""

    def __init__(self, settings: Settings, resolver: Resolver | None = None) -> None:
        self._resolver = resolver or _get_shared_resolver(settings.dns_resolver, settings.dns_timeout)
        self._deadline = time.monotonic() + settings.dns_timeout

    def get_cached(self, name: str, record_type: RecordType) -> Records | None:
        return self._resolver.cache.get((name.lower(), record_type))

    async def query(self, name: str, record_type: RecordType, min_ttl_seconds: float = 0) -> Records:
        """Return the records of `name`, which has no trailing dot. Raises DnsError."""
        if (records := self.get_cached(name, record_type)) is not None:
            return records
        if (remaining_seconds := self._deadline - time.monotonic()) > 0:
            task = self._resolver.start_query((name.lower(), record_type), min_ttl_seconds)
            await asyncio.wait([task], timeout=remaining_seconds)
            if task.done():
                if isinstance(result := task.result(), str):
                    raise DnsError(result)
                return result
        raise DnsError("the query timed out")


async def run_coroutines(*coroutines: Coroutine[Any, Any, Any], return_exceptions: bool = False) -> list[Any]:
    """Like `asyncio.gather`, but a coroutine whose answers are all cached ends at once, without the event loop."""
    loop = asyncio.get_running_loop()
    tasks = [asyncio.Task(coroutine, loop=loop, eager_start=True) for coroutine in coroutines]
    return await asyncio.gather(*tasks, return_exceptions=return_exceptions)


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` to completion in a new thread, since the calling thread may already have an event loop."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, coroutine).result()


def encode_domain(domain: str) -> str:
    """Return `domain` in lower case, with Punycode for its non-ASCII labels, and without a trailing dot."""
    labels = domain.lower().removesuffix(".")[-1000:].split(".")
    return ".".join(label if label.isascii() else "xn--" + label.encode("punycode").decode() for label in labels)


_get_shared_resolver = lru_cache(maxsize=4)(Resolver)


def _format_record(record: Any) -> str:
    if record.rdtype == dns.rdatatype.TXT:
        return b"".join(record.strings).decode("latin-1")
    if record.rdtype in (dns.rdatatype.MX, dns.rdatatype.PTR):
        name = record.exchange if record.rdtype == dns.rdatatype.MX else record.target
        return b".".join(name.labels[:-1]).decode("latin-1")
    return str(record.address)
