"""Runs every ticket of docs/tickets.md through a real Postfix, with the page's own TOML.

To add a ticket, add its section to the page and its entry to TICKETS.
"""

import re
import smtplib
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.search import Query
from tests.authentication.zones import build_txt_records, sign_mail
from tests.deploy.messages import get_field_values
from tests.deploy.test_postfix import Site
from tests.feedback.messages import make_message_from
from tests.policy.test_rules import make_attachment_message
from tests.support.commands import wait_until
from tests.support.daemon import to_crlf
from tests.support.dns import run_dns_server
from tests.support.dovecot import PASSWORD
from tests.support.mail import make_message
from tests.support.postfix import EXTERNAL_CLIENT_ADDRESS
from tests.support.submission import run_sasl_server

PAGE = (Path(__file__).parents[2] / "docs/tickets.md").read_text()
CONFIGS = dict(re.findall(r"(?ms)^## ([^\n]+)\n.*?^```toml\n(.*?)^```", PAGE))
LI, FINANCE, NEWS, ANN = (f"{name}@example.net" for name in ("li", "finance", "news", "ann"))
SCANNER_ADDRESS = "127.0.0.3"
# Nothing is trained, so these signals alone make a message spam.
SUSPICIOUS_MAIL = make_attachment_message("invoice.pdf.exe").replace(b"a@example.org", b"billing@vendor.example")


class Mail(NamedTuple):
    """`expected` maps each recipient to `inbox`, `junk`, `quarantine`, or the SMTP reply code of a refusal.

    `symbol` must be in X-Spam-Status of the first recipient's copy.
    """

    raw: bytes
    expected: dict[str, str | int]
    symbol: str = ""
    login: str = ""
    client: str = EXTERNAL_CLIENT_ADDRESS
    is_signed: bool = False


class Ticket(NamedTuple):
    """`settings` precede the page's lines."""

    mail: list[Mail]
    settings: str = ""


def build_external_recipients(outcome):
    return {f"r{index}@far.example": outcome for index in range(3)}


TICKETS = {
    "Block this subject": Ticket(
        [
            Mail(make_message(subject="=?utf-8?b?5bel6LOH6KOc6LK8?="), {LI: "junk"}, "SALARY_SCAM"),
            Mail(make_message(subject="Re: PAYROLL Notice"), {LI: "junk"}, "SALARY_SCAM"),
            Mail(make_message(subject="payroll question"), {LI: "inbox"}),
        ]
    ),
    "No HTML attachments for finance": Ticket(
        [
            Mail(make_attachment_message("a.htm"), {FINANCE: "quarantine", LI: "inbox"}),
            Mail(make_attachment_message("a.txt"), {FINANCE: "inbox"}),
        ]
    ),
    "Be stricter for me": Ticket(
        [Mail(make_message(), {LI: "junk", ANN: "inbox"}, "STRICT_FOR_LI")],
        '[[rules]]\nname = "borderline"\ndirection = "incoming"\npoints = 3',
    ),
    "Our supplier lands in Junk": Ticket(
        [Mail(SUSPICIOUS_MAIL, {LI: "inbox"}, is_signed=True), Mail(SUSPICIOUS_MAIL, {LI: "junk"})], "dns_timeout = 20"
    ),
    "The scanner lands in Junk": Ticket(
        [Mail(SUSPICIOUS_MAIL, {LI: "inbox"}, "SCANNER", client=SCANNER_ADDRESS), Mail(SUSPICIOUS_MAIL, {LI: "junk"})]
    ),
    "Distrust this site": Ticket(
        [
            Mail(make_message("https://files.drop.example/a"), {LI: "junk"}, "FILE_DROP"),
            Mail(make_message("https://files.other.example/a"), {LI: "inbox"}),
        ]
    ),
    "Someone poses as the boss": Ticket(
        [
            Mail(make_message_from(1, "張偉明 <ceo@gmail.com>"), {LI: "junk"}, "PROTECTED_NAME"),
            Mail(make_message_from(1, '"Zhang, Wei Ming" <ceo@gmail.com>'), {LI: "junk"}, "PROTECTED_NAME"),
            Mail(make_message_from(1, "张伟明 <boss@example.net>"), {LI: "inbox"}),
        ]
    ),
    "An account was stolen": Ticket(
        [
            Mail(make_message(), build_external_recipients(550), login="eve@example.net"),
            Mail(make_message(), build_external_recipients("inbox"), login=LI),
        ]
    ),
    "Our newsletter is deferred": Ticket(
        [
            *[Mail(make_message(), build_external_recipients("inbox"), login=login) for login in (NEWS, NEWS, ANN)],
            Mail(make_message(), build_external_recipients(451), login=ANN),
        ],
        "outbound_limit = 4",
    ),
}


def test_page_and_table_list_same_tickets():
    assert CONFIGS.keys() == TICKETS.keys() and len(CONFIGS) == PAGE.count("```toml")


@pytest.mark.parametrize("setup", ["milter", "before-queue"])
def test_tickets(recipes, home, tmp_path, subtests, setup):
    home.mkdir()
    logins = {mail.login for ticket in TICKETS.values() for mail in ticket.mail if mail.login}
    with ExitStack() as stack:
        dns_address = stack.enter_context(run_dns_server(tmp_path, build_txt_records()))
        main_settings = [*stack.enter_context(run_sasl_server(*logins)), "smtpd_sasl_authenticated_header = yes"]
        site = Site(stack, recipes, home)
        site.start(setup, 'local_domains = ["example.net"]\n', main_settings)
        base_config = (home / "config.toml").read_text()
        for title, ticket in TICKETS.items():
            with subtests.test(title):
                lines = CONFIGS[title].replace("192.0.2.7", SCANNER_ADDRESS).replace('"system"', f'"{dns_address}"')
                (home / "config.toml").write_text(f"{base_config}{ticket.settings}\n{lines}")
                assert site.daemon.reload()
                for mail in ticket.mail:
                    assert_outcomes(site, mail)


def assert_outcomes(site, mail):
    delivered_count, quarantined_ids = len(site.destination.messages), list_quarantined_recipients().keys()
    code = send_mail(site, mail)

    def collect_outcomes():
        outcomes = {
            recipient: "junk" if get_field_values(message.raw, "X-Spam-Flag") else "inbox"
            for message in site.destination.messages[delivered_count:]
            for recipient in message.recipients
        }
        for id, recipients in list_quarantined_recipients().items():
            outcomes |= {recipient.decode(): "quarantine" for recipient in recipients if id not in quarantined_ids}
        return outcomes if len(outcomes) == len(mail.expected) else None

    assert (wait_until(collect_outcomes) if code == 250 else dict.fromkeys(mail.expected, code)) == mail.expected
    if mail.symbol:
        recipient = next(iter(mail.expected))
        [copy] = [message for message in site.destination.messages[delivered_count:] if recipient in message.recipients]
        assert mail.symbol in re.split("[ ,]", get_field_values(copy.raw, "X-Spam-Status")[0])


def send_mail(site, mail):
    """Return the code of the reply to DATA."""
    raw = to_crlf(sign_mail(mail.raw) if mail.is_signed else mail.raw)
    with smtplib.SMTP("127.0.0.1", site.postfix.port, "client.example.org", 120, (mail.client, 0)) as client:
        if mail.login:
            client.login(mail.login, PASSWORD)
        try:
            assert not client.sendmail(mail.login or "a@example.org", list(mail.expected), raw, ["BODY=8BITMIME"])
        except smtplib.SMTPDataError as error:
            return error.smtp_code
    return 250


def list_quarantined_recipients():
    return {message.id: message.recipients for message in Quarantine(load_settings()).search(Query()).items}
