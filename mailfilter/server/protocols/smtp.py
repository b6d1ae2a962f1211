"""The SMTP and LMTP proxy. It has no queue: MAIL and RCPT are forwarded to the next hop as they arrive.

The client gets 250 only after the next hop has accepted the message, or the quarantine has written it to disk.
An internal failure is a 4xx reply.
"""

import re

from mailfilter.delivery import replies
from mailfilter.delivery.maildir import MaildirTransaction
from mailfilter.delivery.next_hop import HopTransaction
from mailfilter.delivery.replies import Reply
from mailfilter.delivery.smtp_client import GREETING_SIGNATURE, HOST_NAME, NextHopError
from mailfilter.delivery.wire import parse_original_recipient, parse_smtp_path
from mailfilter.message.envelope import Envelope
from mailfilter.server.protocols.smtp_base import SmtpBase
from mailfilter.server.relay import TransactionCommands, relay_message
from mailfilter.server.service import MessageJob, Service

MAX_XFORWARD_COUNT = 20
_PASSTHROUGH_EXTENSIONS = (b"8BITMIME", b"SMTPUTF8", b"DSN", b"ENHANCEDSTATUSCODES", b"XFORWARD")
# The next hop might interpret one of these as the end of the command.
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\0\r\n]")
_COMMON_VERBS = frozenset(("XFORWARD", "MAIL", "RCPT", "DATA", "RSET", "NOOP", "VRFY", "QUIT"))


class SmtpProxy(SmtpBase):
    protocol_name = "smtp"
    verbs = _COMMON_VERBS | {"EHLO", "HELO"}
    __ident__ = "ESMTP " + GREETING_SIGNATURE.decode()

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._advertised_extensions: list[bytes] | None = None
        self._transaction: HopTransaction | None = None
        self._xforward_commands: list[bytes] = []
        self._mail_command = b""
        self._sender = b""
        self._recipients: list[bytes] = []
        self._rcpt_commands: list[bytes] = []
        self._original_recipients: list[bytes] = []
        self._transaction_failed = False

    async def run_protocol(self) -> None:
        try:
            await super().run_protocol()
        finally:
            self._reset_transaction()

    async def smtp_HELO(self, hostname: str) -> None:
        if not hostname:
            return await self.send_reply(replies.BAD_SYNTAX)
        self._reset_transaction()
        self._advertised_extensions = []
        return await self.send_reply(Reply(b"250 " + HOST_NAME))

    async def smtp_EHLO(self, hostname: str) -> None:
        if not hostname:
            return await self.send_reply(replies.BAD_SYNTAX)
        self._reset_transaction()
        try:
            hop_extensions = await self.service.next_hop.get_extensions()
        except NextHopError:
            # Advertising fewer extensions would make the client bounce or re-encode mail. MAIL will report the error.
            hop_extensions = MaildirTransaction.extensions
        self._advertised_extensions = [name for name in (*_PASSTHROUGH_EXTENSIONS, b"SIZE") if name in hop_extensions]
        lines = [
            HOST_NAME,
            b"PIPELINING",
            *(hop_extensions[name] for name in _PASSTHROUGH_EXTENSIONS if name in hop_extensions),
        ]
        if b"SIZE" in hop_extensions:
            sizes = [int(size) for size in hop_extensions[b"SIZE"].split()[1:2] if size.isdigit() and len(size) < 20]
            lines.append(b"SIZE %d" % min(filter(None, [*sizes, self.service.settings.max_size])))
        return await self.send_reply(
            Reply(b"".join([b"250-%s\r\n" % line for line in lines[:-1]]) + b"250 " + lines[-1])
        )

    async def smtp_XFORWARD(self, arg: str | None) -> None:
        """Buffer the command until MAIL, since it applies only to the next transaction (Postfix's XFORWARD_README)."""
        if self._transaction:
            return await self.send_reply(replies.IN_TRANSACTION)
        if (
            not arg
            or "=" not in arg
            or _CONTROL_CHARACTER_PATTERN.search(arg)
            or len(self._xforward_commands) >= MAX_XFORWARD_COUNT
        ):
            return await self.send_reply(replies.BAD_SYNTAX)
        self._xforward_commands.append(b"XFORWARD " + arg.encode(errors="surrogateescape"))
        return await self.send_reply(replies.OK)

    async def smtp_MAIL(self, arg: str | None) -> None:
        if self._advertised_extensions is None or self._transaction:
            return await self.send_reply(replies.IN_TRANSACTION if self._transaction else replies.NEED_GREETING)
        if self.service.is_stopping:
            return self.disconnect(replies.SHUTTING_DOWN)
        if not (parsed := _parse_path_command(b"MAIL ", b"FROM:", arg)):
            return await self.send_reply(replies.BAD_SYNTAX)
        self._mail_command, self._sender, parameters = parsed
        sizes = [
            parameter[5:] for parameter in parameters if parameter[:5].upper() == b"SIZE=" and parameter[5:].isdigit()
        ]
        if sizes and float(sizes[0]) > self.service.settings.max_size:
            self.service.report_fault(
                "limit", f"refused a message of {float(sizes[0]):.0f} bytes, which exceeds max_size"
            )
            self._reset_transaction()
            return await self.send_reply(replies.MESSAGE_TOO_BIG)
        self._transaction, self.is_busy = self.service.next_hop.create_transaction(), True
        try:
            reply = self._check_extension_change(
                await self._transaction.send_mail_command(self._mail_command, self._xforward_commands)
            )
        except NextHopError as error:
            reply = self._handle_next_hop_error(error)
        if not reply.ok:
            self._reset_transaction()
            self._transaction_failed = reply.code < 500
        return await self.send_reply(reply)

    async def smtp_RCPT(self, arg: str | None) -> None:
        if not self._transaction:
            return await self.send_reply(self._get_no_transaction_reply())
        if not (parsed := _parse_path_command(b"RCPT ", b"TO:", arg)):
            return await self.send_reply(replies.BAD_SYNTAX)
        # SMTP has one reply for all recipients, and an LMTP next hop may accept only some.
        is_single_recipient = self.protocol_name == "smtp" and self.service.settings.relay.scheme == "lmtp"
        if len(self._recipients) >= (1 if is_single_recipient else self.service.settings.max_recipients):
            return await self.send_reply(replies.TOO_MANY_RECIPIENTS)
        if not self.reserve_memory(0):
            return self.disconnect(replies.INSUFFICIENT_MEMORY)
        try:
            reply = self._check_extension_change((await self._transaction.add_recipients(parsed[0]))[0])
        except NextHopError as error:
            reply = self._handle_next_hop_error(error)
        if reply.ok:
            self.envelope_size += len(parsed[0])
            self._rcpt_commands.append(parsed[0])
            self._recipients.append(parsed[1])
            self._original_recipients.append(parse_original_recipient(parsed[2]))
        return await self.send_reply(reply)

    async def smtp_DATA(self, arg: str | None) -> None:
        if not self._transaction or not self._recipients:
            return await self.send_reply(
                replies.NEED_RECIPIENT if self._transaction else self._get_no_transaction_reply()
            )
        if arg:
            return await self.send_reply(replies.BAD_SYNTAX)
        await self.send_reply(replies.START_MAIL_INPUT)
        refused = await self._receive_message(self._transaction)
        self._reset_transaction()
        return await self.skip_data() if refused else None

    async def smtp_NOOP(self, arg: str) -> None:
        await self.send_reply(replies.OK)

    async def smtp_VRFY(self, arg: str) -> None:
        await self.send_reply(replies.NOT_VERIFIED)

    async def smtp_RSET(self, arg: str) -> None:
        self._reset_transaction()
        await self.send_reply(replies.OK)

    async def smtp_QUIT(self, arg: str) -> None:
        self.disconnect(replies.BYE)

    def _reset_transaction(self) -> None:
        if self._transaction:
            self._transaction.close()
        self._transaction, self._xforward_commands, self._recipients = None, [], []
        self._rcpt_commands, self._original_recipients = [], []
        self.envelope_size = 0
        self.reserve_memory(0)
        self.is_busy = self._transaction_failed = False

    async def _receive_message(self, transaction: HopTransaction) -> bool:
        """Read the message and reply. Return True if it was refused early, so the caller must skip the rest of it."""
        raw = await self.read_data(self.service.settings.max_size)
        reply_count = len(self._recipients) if self.protocol_name == "lmtp" else 1  # RFC 2033, 4.2
        if isinstance(raw, Reply):
            self.service.report_refusal(MessageJob(self.protocol_name, b"", self._build_envelope()), raw)
            self._reset_transaction()
            for _ in range(reply_count):
                await self.send_reply(raw)
            return True
        job = MessageJob(self.protocol_name, raw, self._build_envelope())
        commands = TransactionCommands(self._xforward_commands, self._mail_command, self._rcpt_commands)
        async for reply in relay_message(self.service, job, transaction, commands):
            await self.send_reply(reply)
        return False

    def _build_envelope(self) -> Envelope:
        pairs = (
            attribute.partition("=")
            for line in self._xforward_commands
            for attribute in line.decode("latin-1").split()[1:]
        )
        attributes = {name.upper(): "" if value.upper() == "[UNAVAILABLE]" else value for name, _, value in pairs}
        return Envelope(
            self._sender,
            tuple(self._recipients),
            attributes.get("ADDR"),
            self.peer,
            helo=attributes.get("HELO", ""),
            queue_id=attributes.get("IDENT", ""),
            original_recipients=tuple(filter(None, self._original_recipients)),
        )

    def _check_extension_change(self, reply: Reply) -> Reply:
        """Return `reply`, or a 421 if it is a 5xx and the next hop lacks an extension that this session advertised."""
        assert self._transaction and self._advertised_extensions is not None
        if reply.text.startswith(b"5") and any(
            name not in self._transaction.extensions for name in self._advertised_extensions
        ):
            return replies.EXTENSIONS_CHANGED
        return reply

    def _handle_next_hop_error(self, error: NextHopError) -> Reply:
        self.service.report_fault(
            "next_hop", f"next hop {self.service.settings.relay}: {error}; mail is being deferred"
        )
        self._reset_transaction()
        self._transaction_failed = True
        return replies.NEXT_HOP_FAILED

    def _get_no_transaction_reply(self) -> Reply:
        """Return 451 if the transaction failed temporarily, since a 503 would bounce the mail. Otherwise return 503."""
        return replies.NEXT_HOP_FAILED if self._transaction_failed else replies.NEED_MAIL


class LmtpProxy(SmtpProxy):
    protocol_name = "lmtp"
    verbs = _COMMON_VERBS | {"LHLO"}
    __ident__ = "LMTP " + GREETING_SIGNATURE.decode()
    smtp_LHLO = SmtpProxy.smtp_EHLO


def _parse_path_command(verb: bytes, keyword: bytes, arg: str | None) -> tuple[bytes, bytes, list[bytes]] | None:
    """Return (forwarded command, address, parameters) for MAIL or RCPT, or None if `arg` is malformed."""
    argument = (arg or "").encode(errors="surrogateescape")
    if not arg or _CONTROL_CHARACTER_PATTERN.search(arg) or argument[: len(keyword)].upper() != keyword:
        return None
    path = parse_smtp_path(argument[len(keyword) :])
    return (verb + argument, *path) if path else None
