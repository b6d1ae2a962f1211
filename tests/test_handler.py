"""Embedding the filter in other programs: `Filter.process` and the aiosmtpd handler."""

import asyncio
import smtplib

import pytest
from aiosmtpd.controller import Controller

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from mailfilter.handler import FilteringHandler
from tests.feedback.messages import ANN, NEWS
from tests.support.commands import find_free_port
from tests.support.mail import make_sample
from tests.training.helpers import run_json_lines

HAM, SPAM = (make_sample(900, spam=spam, purity=0.9).replace(b"\n", b"\r\n") for spam in (False, True))


async def test_process_applies_configured_lists(trained_filter, home):
    (home / "config.toml").write_text('block_senders = ["paper.example"]\nspam_action = "quarantine"')
    engine = Filter()
    decision, message = engine.process(HAM, NEWS, [ANN])
    assert (decision.action, decision.verdict, decision.reason) == ("quarantine", "spam", "blocked")
    assert message.startswith(b"X-Spam-Flag: YES\r\n") and message.endswith(HAM)
    assert await engine.process_async(HAM, NEWS, ANN) == (decision, message)
    assert engine.check(HAM).verdict == "ham"


class Inbox:
    def __init__(self):
        self.mail = []

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address != ANN:
            return "550 unknown"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.mail.append((envelope.rcpt_tos, envelope.content))
        return "250 in the inbox"


def send_message(port, raw):
    with smtplib.SMTP("127.0.0.1", port, local_hostname="test.example") as client:
        client.ehlo()
        client.mail(NEWS)
        assert [client.rcpt(recipient)[0] for recipient in (ANN, "nobody@example.net")] == [250, 550]
        return client.data(raw)[0]


@pytest.mark.parametrize(
    ("action", "code", "recipients"),
    [("tag", 250, [ANN]), ("redirect", 250, ["junk@example.net"]), ("quarantine", 250, None), ("reject", 550, None)],
)
async def test_handler_applies_action_before_wrapped_handler(trained_filter, action, code, recipients):
    settings = load_settings(flags={"spam_action": action, "redirect_to": "junk@example.net", "action_threshold": 5})
    inbox, port = Inbox(), find_free_port()
    handler = FilteringHandler(inbox, Filter(settings=settings))
    controller = Controller(handler, "127.0.0.1", port, server_hostname="mx.example.net", ready_timeout=30)
    controller.start()
    try:
        assert [await asyncio.to_thread(send_message, port, raw) for raw in (HAM, SPAM)] == [250, code]
    finally:
        controller.stop()
    (to, ham), *spam = inbox.mail
    assert to == [ANN] and b"X-Mailfilter: ham" in ham and ham.endswith(HAM)
    assert [(to, b"X-Spam-Flag: YES" in raw) for to, raw in spam] == [(recipients, True)] * bool(recipients)
    assert len(run_json_lines("quarantine", "list")) == (action == "quarantine")
