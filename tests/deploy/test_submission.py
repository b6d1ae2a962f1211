"""Mail from logged-in users, through a real Postfix with Dovecot's SASL."""

from contextlib import ExitStack

import pytest

from tests.deploy.messages import get_field_values, make_ham, make_spam
from tests.deploy.test_postfix import Site
from tests.support.commands import wait_until
from tests.support.postfix import SETUPS
from tests.support.submission import run_sasl_server, submit_message

ANN, BLOCKED = "ann@example.net", "eve@example.net"
EXTERNAL_RECIPIENTS = [f"r{index}@far.example" for index in range(3)]
CONFIG = f"""
local_domains = ["example.net"]
outbound_limit = 5
divert_authenticated = true
block_senders = ["{BLOCKED}", "example.net"]
"""


@pytest.fixture(scope="module")
def sasl_settings():
    with run_sasl_server(ANN, BLOCKED) as main_settings:
        yield [*main_settings, "smtpd_sasl_authenticated_header = yes"]


@pytest.fixture
def site(recipes, trained_home):
    with ExitStack() as stack:
        yield Site(stack, recipes, trained_home)


@pytest.mark.parametrize("setup", SETUPS)
def test_limit_defers_and_blocked_login_is_refused(site, sasl_settings, setup):
    site.start(setup, CONFIG, sasl_settings)
    assert submit_message(site.postfix, ANN, make_ham(1), EXTERNAL_RECIPIENTS) == 250
    wait_until(lambda: site.destination.messages)
    codes = [submit_message(site.postfix, login, make_ham(2), EXTERNAL_RECIPIENTS) for login in (ANN, BLOCKED)]
    assert codes == ([250, 250] if setup == "after-queue" else [451, 550])
    assert f"login={ANN}" in site.daemon.wait_for_log_line("outbound_limit of 5")
    assert f"login={BLOCKED}" in site.daemon.wait_for_log_line("the login is in block_senders")
    assert [message.recipients for message in site.destination.messages] == [EXTERNAL_RECIPIENTS]
    assert "status=bounced" not in site.postfix.read_log()


@pytest.mark.parametrize("setup", SETUPS)
def test_only_local_copy_of_logged_in_spam_is_tagged(site, sasl_settings, setup):
    site.start(setup, 'local_domains = ["example.net"]\nblock_senders = ["example.net"]\n', sasl_settings)
    assert submit_message(site.postfix, ANN, make_spam(), ["spam@example.net", "spam@far.example"]) == 250
    assert submit_message(site.postfix, ANN, make_ham(), ["ham@example.net", "ham@far.example"]) == 250
    site.postfix.run_sendmail(make_spam(), "cron@example.net")
    wait_until(lambda: sum(len(message.recipients) for message in site.destination.messages) == 5)
    tagged_recipients = [
        (message.recipients, get_field_values(message.raw, "X-Spam-Flag"))
        for message in site.destination.messages
        if get_field_values(message.raw, "X-Mailfilter")
    ]
    assert tagged_recipients == [(["spam@example.net"], ["YES"])]
