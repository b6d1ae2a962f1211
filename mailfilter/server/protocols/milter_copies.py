"""Sends the copies that the milter cannot produce by editing the mail server's message, through the next hop.

The milter sees neither the SMTP commands nor the mail server's Received field, so both are rebuilt here.
A failure is a 4xx reply.
"""

import re
from collections.abc import Sequence
from email.utils import formatdate
from typing import NamedTuple

from mailfilter.config.settings import SETTING_FIELDS
from mailfilter.delivery.next_hop import build_mail_command, build_rcpt_command
from mailfilter.delivery.replies import NEXT_HOP_FAILED, Reply
from mailfilter.delivery.smtp_client import HOST_NAME, NextHopError
from mailfilter.delivery.wire import parse_smtp_path
from mailfilter.message.address import strip_source_route
from mailfilter.message.envelope import Envelope, parse_client_address
from mailfilter.server.copies import Copy
from mailfilter.server.relay import TransactionCommands, relay_all_copies
from mailfilter.server.service import MessageJob, Service

_DSN_PARAMETER_PATTERN = re.compile(rb"(?:RET|ENVID|NOTIFY|ORCPT)=[!-~]+", re.I)


class EnvelopeCommand(NamedTuple):
    """A MAIL or RCPT command. `path` is as the client sent it, and `resolved_address` the mail server's form or b""."""

    path: bytes = b""
    parameters: bytes = b""
    resolved_address: bytes = b""

    @property
    def address(self) -> bytes:
        parsed_path = parse_smtp_path(self.path)
        return parsed_path[0] if parsed_path else self.path

    def list_removal_forms(self) -> list[bytes]:
        """Sendmail removes a recipient by `path`, and Postfix by the parsed address without a source route."""
        addresses = filter(None, (strip_source_route(self.address), self.resolved_address))
        return [self.path, *(b"<%s>" % address for address in addresses)]


class ReinjectionUnavailableError(Exception):
    """No copy was sent, and the message must be delivered as one."""


async def reinject_copies(
    service: Service, job: MessageJob, copies: Sequence[Copy], mail: EnvelopeCommand, rcpt: Sequence[EnvelopeCommand]
) -> Reply | None:
    """Relay or quarantine `copies`. Return None if all were accepted, and otherwise the reply that defers `job`.

    Raise ReinjectionUnavailableError if an address does not fit in an SMTP command, or if `copies` need a next hop and
    the site has none: `relay` has its default and nothing answers there. Deferring would only make the message bounce.
    """
    if re.search(rb"[\r\n]", b"".join([job.envelope.sender, *job.envelope.recipients])):
        raise ReinjectionUnavailableError
    extensions: dict[bytes, bytes] = {}
    try:
        if any(copy.decision.action != "quarantine" for copy in copies):
            extensions = await service.next_hop.get_extensions()
    except NextHopError as error:
        if service.settings.relay == SETTING_FIELDS["relay"].default:
            raise ReinjectionUnavailableError from None
        service.record_job_fault(job, "next_hop", f"next hop {service.settings.relay}: {error}")
        for copy in copies:
            service.report_outcome(job.create_copy(*copy), [NEXT_HOP_FAILED])
        return NEXT_HOP_FAILED
    envelope = job.envelope
    commands = TransactionCommands(
        (),
        build_mail_command(envelope.sender, envelope.recipients, job.raw, extensions)
        + _select_dsn_parameters(mail, extensions),
        [build_rcpt_command(command.address) + _select_dsn_parameters(command, extensions) for command in rcpt],
        _build_received_field(envelope),
    )
    reply = await relay_all_copies(service, job, copies, commands)
    return None if reply.ok else reply if reply.code < 500 else NEXT_HOP_FAILED


def _select_dsn_parameters(command: EnvelopeCommand, extensions: dict[bytes, bytes]) -> bytes:
    parameters = command.parameters.split(b"\0") if b"DSN" in extensions else []
    return b"".join([b" " + parameter for parameter in parameters if _DSN_PARAMETER_PATTERN.fullmatch(parameter)])


def _build_received_field(envelope: Envelope) -> bytes:
    """Return a Received field that records the client. It has no `for` clause, which could disclose a recipient."""
    client = parse_client_address(envelope.client)
    from_clause = f"from unknown (unknown [{'IPv6:' * (client.version == 6)}{client}])\r\n\t" if client else ""
    id_clause = f" id {envelope.queue_id}" if re.fullmatch(r"[\w-]{1,64}", envelope.queue_id, re.A) else ""
    protocol = "ESMTPA" if envelope.authenticated else "ESMTP"
    by_clause = f"by {HOST_NAME.decode()} (mailfilter) with {protocol}{id_clause}"
    return f"Received: {from_clause}{by_clause};\r\n\t{formatdate(localtime=True)}\r\n".encode()
