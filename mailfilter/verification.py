"""Adds DNS verification results to the envelopes of new mail, before the pipeline. Import it only with `dns_resolver`.

After an internal error, the message is classified without verification. Only the daemon's OverloadedError is raised.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple
from unicodedata import normalize

from mailfilter.authentication.origin import Origin, find_origin
from mailfilter.authentication.records import compute_record_key, record_verification
from mailfilter.authentication.resolver import encode_domain, run_blocking
from mailfilter.authentication.verifier import VerificationRequest, build_request, verify_request
from mailfilter.classifier.signals.links import summarize_links
from mailfilter.classifier.signals.sender import MAX_SENDER_FIELD_LENGTH, parse_sender
from mailfilter.config.settings import Settings
from mailfilter.errors import OverloadedError
from mailfilter.extraction import parse_incoming
from mailfilter.message.address import decode_envelope_address, get_domain
from mailfilter.message.envelope import Envelope, Verification
from mailfilter.message.headers.parsing import FIELD_VALUE_PATTERN, decode_field
from mailfilter.message.headers.tagging import find_header_end
from mailfilter.message.headers.trace import parse_from_addresses
from mailfilter.message.parsing import MessageParser
from mailfilter.policy.direction import detect_direction
from mailfilter.store.popular_domains import load_index
from mailfilter.text.domains import get_registrable_domain

MAX_CONCURRENT_MESSAGE_COUNT = 32

# In bytes. A parser holds copies of its message, so that of a larger one is not retained for classification.
_MAX_RETAINED_SIZE = 512 << 10
_DOMAIN_PATTERN = re.compile(r"[\w-]++(?:\.[\w-]++)++\.?")
_FROM_FIELD_PATTERN = re.compile(rb"(?i)\nfrom" + FIELD_VALUE_PATTERN)


class PreparedMessage(NamedTuple):
    request: VerificationRequest
    record_key: bytes
    parser: MessageParser | None


# Calls a function that parses the message. The daemon and asyncio callers keep that off their event loop.
type ParserRunner = Callable[[Callable[[], PreparedMessage | None]], Awaitable[PreparedMessage | None]]


async def _run_inline(prepare: Callable[[], PreparedMessage | None]) -> PreparedMessage | None:
    return prepare()


async def verify_message(
    raw: bytes, envelope: Envelope, settings: Settings, run_parser: ParserRunner = _run_inline, *, record: bool = True
) -> Envelope:
    """Return `envelope` with its `verification`, which is also stored for training if `record`."""
    try:
        if not (prepared := await run_parser(partial(_prepare_message, raw, envelope, settings))):
            return envelope
        envelope = envelope._replace(parser=prepared.parser)
        verification = await verify_request(prepared.request, settings)
        if record:
            record_verification(prepared.record_key, verification, settings)
    except OverloadedError:
        raise
    except Exception as error:
        verification = Verification(summary=f"error={type(error).__name__}")
    return envelope._replace(verification=verification)


def verify_messages(
    messages: Sequence[tuple[bytes, Envelope]], settings: Settings, *, record: bool = True
) -> list[tuple[bytes, Envelope]]:
    """Run `verify_message` concurrently on `messages`, and block until all are done."""

    async def verify_all() -> list[tuple[bytes, Envelope]]:
        semaphore = asyncio.Semaphore(MAX_CONCURRENT_MESSAGE_COUNT)

        async def verify_one(raw: bytes, envelope: Envelope) -> tuple[bytes, Envelope]:
            async with semaphore:
                return raw, await verify_message(raw, envelope, settings, record=record)

        return await asyncio.gather(*(verify_one(*message) for message in messages))

    return run_blocking(verify_all())


def _prepare_message(raw: bytes, envelope: Envelope, settings: Settings) -> PreparedMessage | None:
    """Return None for outgoing mail that is not filtered, whose links must not be disclosed to a blocklist."""
    direction = detect_direction(raw, envelope, settings)
    if direction == "outgoing" or (direction == "authenticated" and not settings.divert_authenticated):
        return None
    message = parse_incoming(raw, settings)
    origin = Origin() if envelope.is_from_hosted_account else find_origin(raw, envelope, settings)
    domains = _iter_blocklist_domains(message, envelope, settings) if settings.domain_blocklists else ()
    request = build_request(raw, origin, _find_claimed_domains(raw, message), settings, domains)
    return PreparedMessage(request, compute_record_key(message), message if len(raw) <= _MAX_RETAINED_SIZE else None)


def _find_claimed_domains(raw: bytes, message: MessageParser) -> list[str]:
    """Return the domains that a mail client may display for From, whose DMARC policies apply.

    Unless From has exactly one valid domain, the classifier's lenient parse comes first.
    """
    domains = [get_domain(_normalize_address_text(address)) for address in parse_from_addresses(raw)]
    if len(domains) == 1 and _DOMAIN_PATTERN.fullmatch(domains[0]):
        return domains
    sender = message.parse_content().sender
    # Both parsers ignore the fields beyond the header size limit.
    if not sender and (field := _FROM_FIELD_PATTERN.search(raw, 0, find_header_end(raw))):
        sender = decode_field(field[1])
    return [parse_sender(_normalize_address_text(sender[-MAX_SENDER_FIELD_LENGTH:]), ()).host, *domains]


def _normalize_address_text(text: str) -> str:
    """Map compatibility characters and the ideographic full stop to ASCII, as IDNA does."""
    return normalize("NFKC", text).replace("\u3002", ".")


def _iter_blocklist_domains(message: MessageParser, envelope: Envelope, settings: Settings) -> Iterator[str]:
    """Yield the registrable domains of the senders and then of the links, unless they are popular or local."""
    parsed = message.parse_content()
    sender = parse_sender(parsed.sender[-MAX_SENDER_FIELD_LENGTH:], settings.local_domains)
    link_domains = summarize_links(parsed.links, sender, settings.local_domains).domains
    popular_domains = load_index(settings)
    local_domains = {encode_domain(get_registrable_domain(domain)) for domain in settings.local_domains}
    for host in sender.domain, get_domain(decode_envelope_address(envelope.sender)), *link_domains:
        domain = encode_domain(get_registrable_domain(host))
        if domain and domain not in local_domains and domain not in popular_domains:
            yield domain
