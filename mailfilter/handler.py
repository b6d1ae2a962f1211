"""Wraps an aiosmtpd handler with the filter. An internal error replies 451, so that the sender retries."""

import asyncio
from typing import Any

from aiosmtpd.smtp import SMTP, Envelope, Session

from mailfilter.delivery.records import add_to_quarantine
from mailfilter.delivery.replies import OK, REJECTED, STORAGE_FAILED
from mailfilter.engine import Filter, build_received_envelope
from mailfilter.errors import MailfilterError
from mailfilter.store.quarantine.queries import Quarantine, QuarantineFullError


class FilteringHandler:
    """Tags each message and passes it to `handler`, unless `spam_action` diverts it. Other hooks are delegated."""

    def __init__(self, handler: Any, spam_filter: Filter | None = None) -> None:
        self._handler = handler
        self._filter = spam_filter or Filter()
        # aiosmtpd discovers hooks by listing a handler's attributes, so `__getattr__` would not work.
        for name in dir(handler):
            if name.startswith(("handle_", "auth_")) and name != "handle_DATA":
                setattr(self, name, getattr(handler, name))

    async def handle_DATA(self, server: SMTP, session: Session, envelope: Envelope) -> Any:
        raw, settings = envelope.original_content or b"", self._filter.settings
        sender, client = envelope.mail_from or "", session.peer[0] if isinstance(session.peer, tuple) else ""
        decision, message = await self._filter.process_async(
            raw, sender, envelope.rcpt_tos, client=client, authenticated=bool(session.authenticated)
        )
        if decision.action == "reject":
            return str(REJECTED)
        if decision.action == "quarantine":
            try:
                received_envelope = build_received_envelope(sender, envelope.rcpt_tos)
                await asyncio.to_thread(add_to_quarantine, Quarantine(settings), raw, received_envelope, decision)
                return str(OK)
            except QuarantineFullError:
                pass  # the message is tagged and delivered instead
            except MailfilterError, OSError:
                return str(STORAGE_FAILED)
        if decision.action == "redirect" and settings.redirect_to:
            envelope.rcpt_tos = [settings.redirect_to]
        envelope.original_content = message
        envelope.content = message.decode(errors="surrogateescape") if isinstance(envelope.content, str) else message
        if not hasattr(self._handler, "handle_DATA"):
            return str(OK)
        return await self._handler.handle_DATA(server, session, envelope)
