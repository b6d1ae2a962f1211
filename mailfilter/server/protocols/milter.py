"""The milter protocol, versions 2 to 6, for Postfix and Sendmail.

The mail server keeps the message and receives only modifications, so everything else stays unchanged. If recipients'
decisions differ, that message keeps the mildest, and the other recipients are removed once their copies are accepted.
An internal failure is a 451. A protocol error closes the connection, and the mail server applies its default action.
"""

import struct
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from mailfilter.delivery import replies
from mailfilter.delivery.replies import Reply
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers.tagging import Tag, add_subject_prefix, escape_own_fields
from mailfilter.server.copies import plan_copies_per_destination
from mailfilter.server.protocols.milter_copies import EnvelopeCommand, ReinjectionUnavailableError, reinject_copies
from mailfilter.server.protocols.session import Session
from mailfilter.server.service import MessageJob, Service

# The mail server sends nothing while it receives a message, however slow its client is. This is libmilter's timeout.
MIN_IDLE_TIMEOUT = 7200
MAX_CONTENT_LENGTH = 64 << 20  # for a packet with a header field or a body chunk
MAX_COMMAND_LENGTH = 65_536
MAX_FIELD_COUNT = 100_000
# Python's memory overhead per stored field or address, divided by MESSAGE_COPY_COUNT.
_ITEM_OVERHEAD_BYTES = 40

# From libmilter's mfapi.h and mfdef.h.
_ADD_HEADERS, _ADD_RECIPIENTS, _DELETE_RECIPIENTS, _CHANGE_HEADERS = 0x01, 0x04, 0x08, 0x10
_REQUIRED_ACTIONS = _ADD_HEADERS | _ADD_RECIPIENTS | _DELETE_RECIPIENTS | _CHANGE_HEADERS
_NO_END_OF_HEADER, _NO_UNKNOWN, _NO_DATA, _LEADING_SPACE = 0x40, 0x100, 0x200, 0x100000
# Commands whose reply is "continue", and the flag that omits it. RCPT always gets a reply, to enforce max_recipients.
_NO_REPLY_FLAGS = {b"C": 0x1000, b"M": 0x4000, b"L": 0x80, b"B": 0x80000, b"H": 0x2000, b"T": 0, b"N": 0, b"U": 0}
_REQUESTED_PROTOCOL_FLAGS = _NO_END_OF_HEADER | _NO_UNKNOWN | _NO_DATA | _LEADING_SPACE | sum(_NO_REPLY_FLAGS.values())


class MilterSession(Session):
    _queue_id: bytes
    _body: bytearray
    _message_size: int
    _refusal: Reply | None

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._version = self._protocol_flags = 0
        self._client_address = self._helo = ""
        self._is_local_submission = False
        self._reset_message()

    async def run_protocol(self) -> None:
        while True:
            if len(self.read_buffer) < 5:
                await self.fill_buffer(5)
            size = int.from_bytes(self.read_buffer[:4])
            command = bytes(self.read_buffer[4:5])
            max_length = MAX_CONTENT_LENGTH if command in b"LBE" else MAX_COMMAND_LENGTH
            if not 0 < size <= max_length or not (self._version or command == b"O"):
                return self.service.report_fault("limit", "a client of the milter address sent an invalid packet")
            data = await self._read_payload(size)
            if command == b"Q":
                return None
            if command == b"E":
                await self.send(await self._handle_end_of_message(data))
                self._reset_message()
            elif response := self._handle_command(command, data):
                await self.send(response)

    async def _read_payload(self, size: int) -> bytes:
        """Read a packet and return its payload. If no memory is available for a long one, skip it and return b""."""
        while len(self.read_buffer) < 4 + size:
            if size > MAX_COMMAND_LENGTH and (
                self._refusal or not self.reserve_memory(self._message_size + len(self.read_buffer))
            ):
                self._set_refusal(replies.INSUFFICIENT_MEMORY)
                await self.skip_bytes(4 + size)
                return b""
            await self.fill_buffer(len(self.read_buffer) + 1)
        data = bytes(self.read_buffer[5 : 4 + size])
        del self.read_buffer[: 4 + size]
        return data

    def _handle_command(self, command: bytes, data: bytes) -> bytes:
        """Handle any `command` except end-of-message, and return the response, or b"" if none is due."""
        if command == b"L":
            name, _, value = data.removesuffix(b"\0").partition(b"\0")
            if self._try_reserve(len(data) + 1, _ITEM_OVERHEAD_BYTES):
                self._header_fields.append((name, value if self._protocol_flags & _LEADING_SPACE else b" " + value))
        elif command == b"B":
            if self._try_reserve(len(data)):
                self._body += data
        elif command == b"D":
            macro_parts = data[1:].split(b"\0")
            macros = {
                name.strip(b"{}"): value for name, value in zip(macro_parts[::2], macro_parts[1::2], strict=False)
            }
            if data[:1] == b"M":
                self._login = macros.get(b"auth_authen", b"")
            elif data[:1] == b"R" and len(self._resolved_recipients) < self.service.settings.max_recipients:
                address = macros.get(b"rcpt_addr")
                if address and self._try_reserve(0, len(address) + _ITEM_OVERHEAD_BYTES):
                    self._resolved_recipients.append(address)
                    self._resolved_address = address
            self._queue_id = macros.get(b"i") or self._queue_id
        elif command == b"M":
            self._reset_message(self._login, self._queue_id)
            self._mail_command, self.is_busy = EnvelopeCommand(*data.split(b"\0", 1)), True
        elif command == b"R":
            resolved_address, self._resolved_address = self._resolved_address, b""
            if len(self._recipients) >= self.service.settings.max_recipients:
                return _encode_reply(replies.TOO_MANY_RECIPIENTS)
            if self._try_reserve(0, len(data) + _ITEM_OVERHEAD_BYTES):
                path, _, parameters = data.partition(b"\0")
                self._recipients.append(EnvelopeCommand(path, parameters, resolved_address))
            return _encode_packet(b"c")
        elif command == b"C":
            socket_info = data.partition(b"\0")[2]  # address family (1 byte), port (2 bytes), address
            self._client_address = (
                socket_info[3:].partition(b"\0")[0].decode("latin-1") if socket_info[:1] in (b"4", b"6") else ""
            )
            # Postfix presents mail from its sendmail command as a loopback client on port 0, which no socket has.
            self._is_local_submission = socket_info[1:3] == b"\0\0" and self._client_address in ("127.0.0.1", "::1")
        elif command == b"H":
            self._helo = data.partition(b"\0")[0].decode("latin-1")
        elif command == b"O":
            return self._handle_negotiation(data)
        elif command in (b"A", b"K"):
            self._reset_message()
        elif command not in _NO_REPLY_FLAGS:
            raise EOFError
        return (
            _encode_packet(b"c")
            if command in _NO_REPLY_FLAGS and not self._protocol_flags & _NO_REPLY_FLAGS[command]
            else b""
        )

    def _handle_negotiation(self, data: bytes) -> bytes:
        version, actions, protocol = struct.unpack("!III", data[:12].ljust(12, b"\0"))
        if version < 2 or actions & _REQUIRED_ACTIONS != _REQUIRED_ACTIONS:
            self.service.report_fault("limit", "the mail server does not let a milter edit headers and recipients")
            raise EOFError
        self._version, self._protocol_flags = min(version, 6), protocol & _REQUESTED_PROTOCOL_FLAGS
        self.idle_timeout = max(self.idle_timeout, MIN_IDLE_TIMEOUT)
        return _encode_packet(b"O", struct.pack("!III", self._version, _REQUIRED_ACTIONS, self._protocol_flags))

    async def _handle_end_of_message(self, last_chunk: bytes) -> bytes:
        self._handle_command(b"B", last_chunk)
        recipients = tuple(recipient.address for recipient in self._recipients)
        queue_id = self._queue_id.decode("latin-1")
        envelope = Envelope(
            self._mail_command.address,
            recipients,
            self._client_address,
            authenticated=bool(self._login),
            has_received_field=False,
            helo=self._helo or "unknown",  # "" would mean that the front end cannot report it
            queue_id=queue_id,
            submitted=self._is_local_submission,
            original_recipients=tuple(self._resolved_recipients),
            login=self._login.decode(errors="replace"),
        )
        if self._refusal:
            too_big_cause = f"the message exceeds max_size, or has more than {MAX_FIELD_COUNT} header fields"
            self.service.report_refusal(MessageJob("milter", b"", envelope), self._refusal, too_big_cause)
            return _encode_reply(self._refusal)
        header = b"".join([name + b":" + value + b"\n" for name, value in self._header_fields])
        raw = b"".join((header.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"), b"\r\n", self._body))
        self._body.clear()
        job = MessageJob("milter", raw, envelope)
        reply: Reply | None = None
        try:
            decision = await self.service.classify_message(job)
            reply = await self.service.check_submission(job)
            kept_indices: Sequence[int] = range(len(recipients))
            if not reply and (copies := plan_copies_per_destination(decision.each)):
                with suppress(ReinjectionUnavailableError):
                    reply = await reinject_copies(self.service, job, copies[:-1], self._mail_command, self._recipients)
                    decision, kept_indices = copies[-1]
                    job = job.create_copy(decision, kept_indices)
            if not (reply := reply or await self.service.apply_action(job)):
                is_redirect = decision.action == "redirect"
                edits = self._encode_header_edits(decision.tag)
                edits += self._encode_recipient_removals(() if is_redirect else kept_indices)
                if is_redirect:
                    edits += _encode_packet(b"+", b"<%s>\0" % self.service.settings.redirect_to.encode())
        except Exception as error:
            self.service.record_job_exception(job, error)
            reply = replies.LOCAL_ERROR
        self.service.report_outcome(job, [reply] if reply else [])
        if reply is None:
            return edits + _encode_packet(b"c")
        return _encode_packet(b"d") if reply.ok else _encode_reply(reply)

    def _encode_header_edits(self, tag: Tag) -> bytes:
        """Encode the header modifications for `tag`.

        A change identifies a field by its index among those of the same name, so changes are sent in reverse order.
        """
        changes, added_fields = [], tag.build_fields()
        field_counts = Counter[bytes]()
        for name, value in self._header_fields:
            key = name.strip().lower()
            field_counts[key] += 1
            is_removed = tag.should_replace(key)
            new_value = (
                b"" if is_removed else escape_own_fields(value) if b"\r" in value and tag.write_mode == "all" else value
            )
            if tag.subject_prefix and key == b"subject" and field_counts[key] == 1:
                new_value = add_subject_prefix(new_value, tag.subject_prefix)
            if new_value != value or is_removed:
                changes.append(self._encode_header_packet(b"m", field_counts[key], name.strip(), new_value))
        if tag.subject_prefix and not field_counts[b"subject"]:
            added_fields.append((b"Subject", add_subject_prefix(b"", tag.subject_prefix)))
        return b"".join(
            [*changes[::-1], *(self._encode_header_packet(b"i", 0, name, value) for name, value in added_fields[::-1])]
        )

    def _encode_header_packet(self, command: bytes, index: int, name: bytes, value: bytes) -> bytes:
        if not self._protocol_flags & _LEADING_SPACE:
            value = value.removeprefix(b" ")
        return _encode_packet(command, index.to_bytes(4) + name + b"\0" + value + b"\0")

    def _encode_recipient_removals(self, kept_indices: Sequence[int]) -> bytes:
        """Encode the removal of every recipient not at `kept_indices`, in each form that no kept recipient shares."""
        if len(kept_indices) == len(self._recipients):
            return b""
        kept_forms = {form for index in kept_indices for form in self._recipients[index].list_removal_forms()}
        forms = dict.fromkeys(form for recipient in self._recipients for form in recipient.list_removal_forms())
        return b"".join([_encode_packet(b"-", form + b"\0") for form in forms if form not in kept_forms])

    def _try_reserve(self, size: int, extra_size: int = 0) -> bool:
        """Reserve `size` more bytes of the message, and `extra_size` bytes that do not count toward max_size.

        Return False if the message is refused, in which case the caller discards the data.
        """
        self._message_size += size
        if self._message_size > self.service.settings.max_size or len(self._header_fields) > MAX_FIELD_COUNT:
            self._set_refusal(replies.MESSAGE_TOO_BIG)
        elif not self._refusal:
            self.envelope_size += extra_size
            if not self.reserve_memory(self._message_size):
                self._set_refusal(replies.INSUFFICIENT_MEMORY)
        return not self._refusal

    def _set_refusal(self, reply: Reply) -> None:
        """Store `reply` to be sent at the end of the message, and release the message's memory immediately."""
        if self._refusal is not replies.MESSAGE_TOO_BIG:
            self._refusal = reply
        self._header_fields.clear()
        self._body.clear()
        self.reserve_memory(0)

    def _reset_message(self, login: bytes = b"", queue_id: bytes = b"") -> None:
        """Reset the per-message state. MAIL passes `login` and `queue_id`, because its macros precede it."""
        self.is_busy = False
        self._login = login
        self._queue_id = queue_id
        self._mail_command = EnvelopeCommand()
        self._resolved_address = b""
        self._recipients: list[EnvelopeCommand] = []
        self._resolved_recipients: list[bytes] = []
        self._header_fields: list[tuple[bytes, bytes]] = []
        self._body = bytearray()
        self._message_size = self.envelope_size = 0
        self._refusal = None
        self.reserve_memory(0)


def _encode_packet(command: bytes, data: bytes = b"") -> bytes:
    return (len(data) + 1).to_bytes(4) + command + data


def _encode_reply(reply: Reply) -> bytes:
    return _encode_packet(b"y", reply.text + b"\0")
