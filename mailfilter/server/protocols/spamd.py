"""SpamAssassin's spamd protocol, for spamc, Exim and Haraka, with the verbs FILTER and CLASSIFY for our commands.

Each connection carries one request. An error response has a sysexits.h code, on which clients deliver mail unfiltered.
"""

import asyncio
import contextlib
import os
import re
import sys
import zlib

from mailfilter.concurrency.offload import run_offloaded
from mailfilter.config.sockets import TIMEOUT_EXTENSION_PREFIX
from mailfilter.delivery.replies import Reply
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.message.envelope import parse_recorded_envelope
from mailfilter.message.headers.tagging import Tag, add_tag, find_header_end
from mailfilter.server.protocols.classify_request import handle_classify_request, has_spare_capacity
from mailfilter.server.protocols.client_settings import get_client_engine, require_matching_variables
from mailfilter.server.protocols.session import Session
from mailfilter.server.protocols.users import build_request_envelope, resolve_labeler
from mailfilter.server.service import MessageJob, Service

MAX_HEADER_LENGTH = 1 << 20  # `filter` sends its allowlists and blocklists in the request header
_DECOMPRESS_CHUNK_SIZE = 128 << 10
_VERBS = "CHECK SYMBOLS REPORT REPORT_IFSPAM PROCESS HEADERS TELL PING SKIP FILTER CLASSIFY".split()
_REQUEST_LINE_PATTERN = re.compile(r"([A-Z_]+) SPAMC/(\d{1,3})\.(\d{1,3})")
_OK_STATUS_LINE = "SPAMD/1.1 0 EX_OK\r\n"


class SpamdError(Exception):
    """An error response: a status line only, since after TELL spamc ignores the code and treats a blank line as OK."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"SPAMD/1.0 {code} {' '.join(text.split())}\r\n")


class SpamdSession(Session):
    """`role` is the listener's role: `private`, `score_socket`, `teach_socket` or `spamd`."""

    def __init__(self, service: Service, role: str) -> None:
        super().__init__(service)
        self._role = role

    async def run_protocol(self) -> None:
        try:
            return await self.send(await self._handle_request())
        except SpamdError as error:
            # The traceback references the message, so leave this block before waiting for the client.
            status = str(error).encode(errors="replace")
        self.is_busy = False
        self.read_buffer.clear()
        self.envelope_size = 0
        self.reserve_memory(0)
        await self.send(status)
        return await self.drain_input()

    def encode_closing_reply(self, reply: Reply) -> bytes:
        return str(SpamdError(os.EX_TEMPFAIL, str(reply).split(" ", 2)[2])).encode()

    async def _handle_request(self) -> bytes:
        request = _REQUEST_LINE_PATTERN.fullmatch(await self._read_line(200))
        if not request or request[1] not in _VERBS:
            raise SpamdError(os.EX_PROTOCOL, "Bad header line")
        self.is_busy = True
        verb = request[1]
        if verb in ("PING", "SKIP"):
            return b"SPAMD/1.5 0 PONG\r\n" if verb == "PING" else b""
        fields = {}
        while line := await self._read_line(MAX_HEADER_LENGTH - self.envelope_size):
            self.envelope_size += len(line) + 100
            name, _, value = line.partition(":")
            fields[name.strip().lower()] = value.strip()
        if verb == "CLASSIFY" and not has_spare_capacity(self.service, fields, self.envelope_size):
            raise SpamdError(os.EX_UNAVAILABLE, "Content-length is missing, or exceeds the spare capacity")
        raw = await self._read_message(fields)
        if verb == "TELL":
            return await self._handle_tell(raw, fields)
        if verb == "CLASSIFY":
            return await self._handle_classify(raw, fields)
        try:
            engine = (
                get_client_engine(fields.get("options", ""), self._role, self.service.settings)
                if verb == "FILTER"
                else None
            )
        except MailfilterError as error:
            raise SpamdError(os.EX_CONFIG, "The daemon cannot apply these settings") from error
        # `filter` sends User only when given --for, so its value is always the recipient.
        user = fields.get("user", "")
        envelope = (
            parse_recorded_envelope(raw, user) if engine else build_request_envelope(raw, user, self.service.settings)
        )
        if engine and engine.settings.dns_resolver:
            await self.send(TIMEOUT_EXTENSION_PREFIX + b"%.3f\r\n" % engine.settings.dns_timeout)
        job = MessageJob("filter" if engine else "spamd", raw, envelope)
        tag = (await self.service.classify_message(job, engine)).tag
        self.service.report_outcome(job)
        spam, score, threshold = tag.get_reported_result()
        header = f"{_OK_STATUS_LINE}Spam: {spam} ; {score:.1f} / {threshold:.1f}\r\n"
        if verb == "CHECK":
            return f"{header}\r\n".encode()
        body = await run_offloaded(lambda raw: _build_response_body(verb, raw, tag), raw)
        # Exim uses protocol 1.2, and would treat a Content-length field as part of the report.
        if verb in ("PROCESS", "HEADERS", "FILTER") or (int(request[2]), int(request[3])) >= (1, 3):
            header += f"Content-length: {len(body)}\r\n"
        return f"{header}\r\n".encode() + body

    async def _read_line(self, max_length: int) -> str:
        search_offset = 0
        while (end := self.read_buffer.find(b"\n", search_offset)) < 0 and (
            search_offset := len(self.read_buffer)
        ) <= max_length:
            if search_offset:
                self._require_memory(search_offset)
            await self.fill_buffer(search_offset + 1)
        if not 0 <= end <= max_length:
            raise SpamdError(os.EX_PROTOCOL, "Header too long")
        line = self.read_buffer[:end].decode(errors="replace").strip()
        del self.read_buffer[: end + 1]
        return line

    async def _read_message(self, fields: dict[str, str]) -> bytes:
        """Read Content-length bytes, or until EOF if `fields` has no Content-length, and decompress if requested."""
        content_length = fields.get("content-length")
        if content_length is not None and not re.fullmatch(r"[0-9]{1,18}", content_length):
            raise SpamdError(os.EX_PROTOCOL, "Bad Content-length")
        size = sys.maxsize if content_length is None else int(content_length)
        if content_length is not None:
            self._require_size(size)
        while len(self.read_buffer) < size and await self.receive():
            self._require_size_and_memory(min(len(self.read_buffer), size))
        if content_length is not None and len(self.read_buffer) < size:
            raise SpamdError(os.EX_PROTOCOL, "The message is shorter than its Content-length")
        del self.read_buffer[size:]
        self._require_size_and_memory(len(self.read_buffer))
        raw = bytes(self.read_buffer)
        self.read_buffer.clear()
        return await self._decompress_message(raw) if "compress" in fields else raw

    async def _decompress_message(self, data: bytes) -> bytes:
        """Decompress `data` in chunks and check the limits after each, since zlib can expand a thousandfold."""
        decompressor, raw = zlib.decompressobj(), bytearray()
        with contextlib.suppress(zlib.error):
            for start in range(0, len(data), _DECOMPRESS_CHUNK_SIZE):
                chunk = data[start : start + _DECOMPRESS_CHUNK_SIZE]
                while not decompressor.eof and (inflated := decompressor.decompress(chunk, _DECOMPRESS_CHUNK_SIZE)):
                    self._require_size_and_memory(max(len(raw) + len(inflated), len(data)))
                    raw += inflated
                    chunk = decompressor.unconsumed_tail
                    await asyncio.sleep(0)  # yields to other connections
        if not decompressor.eof:
            raise SpamdError(os.EX_PROTOCOL, "The message is not in zlib's format")
        return bytes(raw)

    def _require_size(self, size: int) -> None:
        if size > self.service.settings.max_size:
            self.service.report_fault("limit", "refused a spamd request that exceeds max_size")
            raise SpamdError(os.EX_DATAERR, "The message exceeds max_size")

    def _require_size_and_memory(self, size: int) -> None:
        self._require_size(size)
        self._require_memory(size)

    def _require_memory(self, size: int) -> None:
        if not self.reserve_memory(size):
            self.service.report_fault("limit", "refused a spamd request: memory_limit is reached")
            raise SpamdError(os.EX_TEMPFAIL, "Too much mail in progress, try again later")

    async def _handle_classify(self, body: bytes, fields: dict[str, str]) -> bytes:
        if self._role != "private":
            raise SpamdError(os.EX_NOPERM, "CLASSIFY is only for the home's owner")
        try:
            results = await handle_classify_request(self.service, fields, body)
        except MailfilterError as error:
            raise SpamdError(os.EX_UNAVAILABLE, str(error)) from None
        return f"{_OK_STATUS_LINE}Content-length: {len(results)}\r\n\r\n".encode() + results

    async def _handle_tell(self, raw: bytes, fields: dict[str, str]) -> bytes:
        if self._role == "score_socket" or (self._role == "spamd" and not self.service.settings.spamd_teach):
            remedy = "set spamd_teach, or use teach_socket" if self._role == "spamd" else "use teach_socket"
            self.service.report_fault("teaching", f"refused TELL through {self._role}; to train, {remedy}")
            raise SpamdError(os.EX_NOPERM, f"This address only scores; to train, {remedy}")
        is_set, is_remove = ("local" in fields.get(name, "").lower() for name in ("set", "remove"))
        action = "forget" if is_remove else fields.get("message-class", "").lower()
        if not (is_set or is_remove):
            return f"{_OK_STATUS_LINE}\r\n".encode()
        if (is_set and is_remove) or (is_set and action not in ("ham", "spam")):
            raise SpamdError(os.EX_USAGE, "TELL needs either Set with a Message-class, or Remove")
        if not raw or raw.isspace():
            raise SpamdError(os.EX_DATAERR, "The message is empty")
        if self._role == "private" and "variables" in fields:
            try:
                require_matching_variables(fields["variables"], self.service.settings)
            except MailfilterError as error:
                raise SpamdError(os.EX_CONFIG, "The daemon cannot apply these settings") from error
        # The account lookup may block on a directory server.
        labeler = await asyncio.to_thread(
            resolve_labeler, fields.get("user", ""), self.get_peer_uid(), self.service.settings
        )
        if labeler is None:
            self.service.report_fault(
                "teaching", f"refused TELL from UID {self.get_peer_uid()} on behalf of another user"
            )
            raise SpamdError(os.EX_NOPERM, "An account with a login shell may train only as its own user")
        # The owner's `train -` has the same origin whether or not it goes through the daemon.
        origin = "-" if self._role == "private" and fields.get("origin") == "-" else "spamd"
        try:
            outcome = await self.service.train_message(raw, action, labeler, origin)
        except MailfilterError as error:
            raise SpamdError(os.EX_TEMPFAIL if isinstance(error, TemporaryError) else os.EX_IOERR, str(error)) from None
        response_fields = "" if outcome == "known" else "DidRemove: local\r\n" if is_remove else "DidSet: local\r\n"
        if "origin" in fields:  # sent only by mailfilter's own client
            response_fields += f"Outcome: {outcome}\r\n"
        return f"{_OK_STATUS_LINE}{response_fields}\r\n".encode()


def _build_response_body(verb: str, raw: bytes, tag: Tag) -> bytes:
    if verb == "SYMBOLS":
        return ",".join(tag.list_symbols()).encode()
    if verb.startswith("REPORT"):
        return _format_report(tag).encode() if verb == "REPORT" or tag.get_reported_result()[0] else b""
    message = add_tag(raw, tag)
    if verb != "HEADERS":
        return message
    return message[: message.find(b"\n", find_header_end(message)) + 1 or None]


def _format_report(tag: Tag) -> str:
    """Format the report in SpamAssassin's layout, which scripts parse."""
    score, threshold = tag.get_rounded_scores()
    first_symbol, *other_symbols = tag.list_symbols()
    return (
        f"Content analysis details:   ({score:.1f} points, {threshold:.1f} required)\n\n"
        f" pts rule name              description\n---- {'-' * 22} {'-' * 50}\n"
        f"{score:4.1f} {first_symbol:22} mailfilter says {tag.verdict} ({tag.reason})\n"
    ) + "".join(f" 0.0 {name}\n" for name in other_symbols)
