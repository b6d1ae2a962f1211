"""Sends a harmless test message, and traces it through the mail server, the filter, the queue and the mailbox.

Each stage yields a finding. It has the null sender, so it cannot bounce. Raises MailfilterError if a program fails.
"""

import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import formatdate
from pathlib import Path
from typing import Any

from mailfilter.app.history import build_query, search_history
from mailfilter.config.settings import Settings
from mailfilter.config.values import Address
from mailfilter.delivery.next_hop import deliver_message
from mailfilter.setup import dovecot
from mailfilter.setup.findings import Finding
from mailfilter.setup.postfix import PostfixConfig
from mailfilter.setup.programs import poll_until, run_program
from mailfilter.store.history import HistoryEntry

_SMTP_TIMEOUT, _DELIVERY_TIMEOUT, _HISTORY_TIMEOUT = 30, 20, 10
_MAX_HEADER_LENGTH = 16_384
_LOG_REMEDY = "See the mail server's log."
_MESSAGE_TEMPLATE = """\
From: mailfilter <postmaster@{domain}>
To: {recipient}
Subject: mailfilter test {token}
Date: {date}
Message-ID: <{token}@{domain}>
Auto-Submitted: auto-generated

This test message was sent by `mailfilter doctor --send`. You can delete it.
"""


def run_probe(settings: Settings, postfix_config: PostfixConfig | None, recipient: str) -> Iterator[Finding]:
    token, sent_at = secrets.token_hex(8), time.time()
    text = _MESSAGE_TEMPLATE.format(
        recipient=recipient, domain=recipient.rpartition("@")[2], token=token, date=formatdate()
    )
    address = postfix_config.get_incoming_address() if postfix_config else settings.smtp or Address("127.0.0.1", 25)
    [reply] = deliver_message(address, b"", [recipient.encode()], text.encode(), _SMTP_TIMEOUT)
    if not reply.ok:
        yield Finding("send", "error", f"{address} did not accept the test message: {reply}.", _LOG_REMEDY)
        return
    yield Finding("send", "ok", f"{address} accepted the test message: {reply}.")

    if postfix_config and not poll_until(lambda: _is_delivery_attempted(sent_at), _DELIVERY_TIMEOUT):
        yield Finding("send", "error", f"It is still queued after {_DELIVERY_TIMEOUT} s.", _LOG_REMEDY)
        return
    if postfix_config and (queued := _list_queued_recipients(sent_at)):
        yield Finding("send", "error", f"Postfix deferred it: {queued[0].get('delay_reason')}.", _LOG_REMEDY)
        return

    folder, verdict = _find_delivered_copy(recipient, token)
    entry = None if verdict else poll_until(lambda: _find_history_entry(settings, token, sent_at), _HISTORY_TIMEOUT)
    if entry and entry.outgoing:
        yield Finding(
            "send", "error", "It counted as outgoing, so it was not filtered.", "Add its domain to local_domains."
        )
    elif verdict or entry:
        result = f"{entry.verdict}; reason={entry.reason}; action={entry.action}" if entry else verdict
        if "reason=error" in result:
            yield Finding("send", "error", f"The filter failed: {result}.", "Run `mailfilter status`.")
        else:
            yield Finding("send", "ok", f"The filter classified it: {result}.")
    elif folder or settings.history_days:
        yield Finding("send", "error", "It bypassed the filter.", "Run `mailfilter init`, and reload the mail server.")
    if folder:
        yield Finding("send", "ok", f"It arrived in {folder}.")
    else:
        remedy = f"Look for the subject `mailfilter test {token}` in the mailbox, or see the mail server's log."
        yield Finding("send", "warning", "It was not found in a mailbox that doctor can read.", remedy)


def _list_queued_recipients(sent_at: float) -> list[dict[str, Any]]:
    """Return the queue's recipients of the test message. Its queue ID changes in a proxy, and an alias its address."""
    messages = map(json.loads, run_program("postqueue", "-j").stdout.splitlines())
    return [
        queued_recipient
        for message in messages
        if message["sender"] in ("", "MAILER-DAEMON") and message["arrival_time"] >= int(sent_at)
        for queued_recipient in message["recipients"]
    ]


def _is_delivery_attempted(sent_at: float) -> bool:
    return all("delay_reason" in queued for queued in _list_queued_recipients(sent_at))


def _find_history_entry(settings: Settings, token: str, sent_at: float) -> HistoryEntry | None:
    return next(iter(search_history(settings, build_query(subject=token, since=sent_at - 1)).items), None)


def _find_delivered_copy(recipient: str, token: str) -> tuple[str, str]:
    """Return the folder and the X-Mailfilter value of the delivered message, or "" for each that was not found."""
    if os.geteuid() == 0 and dovecot.is_dovecot_installed():
        for user in (recipient, recipient.rpartition("@")[0]):
            command = "doveadm", "-f", "json", "fetch", "-u", user, "mailbox hdr.x-mailfilter", "subject", token
            result = run_program(*command, "since", "1days", check=False)
            if not result.returncode and (rows := json.loads(result.stdout or "[]")):
                return f"{rows[0]['mailbox']} of {user}", " ".join(rows[0]["hdr.x-mailfilter"].split())
    maildir = Path.home() / "Maildir"
    for path in (*maildir.glob("new/*"), *maildir.glob(".Junk/new/*")):
        with suppress(OSError), path.open("rb") as file:  # a mail client may move it meanwhile
            if token.encode() in (header := file.read(_MAX_HEADER_LENGTH)):
                match = re.search(rb"(?mi)^X-Mailfilter: *([ -~]*)", header)
                return str(path.parents[1]), match[1].decode() if match else ""
    return "", ""
