"""deploy/postfix, on a real Postfix."""

import contextlib
import json
import os
import subprocess

import pytest

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from tests.authentication.zones import OTHER_CLIENT, build_txt_records, make_mail, sign_mail
from tests.deploy.messages import FORGED_FIELDS, get_field_values, make_gtube, make_ham, make_spam, parse_verdict
from tests.support.commands import run_mailfilter, wait_until
from tests.support.daemon import Daemon, to_crlf
from tests.support.dns import run_dns_server
from tests.support.mail import make_message
from tests.support.next_hop import NextHop
from tests.support.opendkim import run_opendkim
from tests.support.postfix import EXTERNAL_CLIENT_ADDRESS, SETUPS, Postfix
from tests.support.recipes import DEPLOY_DIRECTORY

parametrize_setups = pytest.mark.parametrize("setup", SETUPS)


class Site:
    """Postfix and the daemon, configured by a recipe, and the SMTP server that is the mail's final destination."""

    def __init__(self, stack, recipes, home):
        self._stack, self._recipes, self._home = stack, recipes, home
        self.destination = stack.enter_context(NextHop())
        self.postfix = Postfix(self.destination.port)

    def start(self, setup, config="", main_settings=()):
        """Start Postfix and the daemon. `main_settings` are written to main.cf before the recipe is applied."""
        if main_settings:
            self.postfix.configure("-e", *main_settings)
        self._stack.enter_context(self.postfix.apply_setup(self._recipes, setup))
        (self._home / "config.toml").write_text(self._recipes.build_config(f"postfix/{setup}.sh") + config)
        self.daemon = self._stack.enter_context(Daemon(protocols=""))

    def deliver(self, raw, **envelope):
        previous_count = len(self.destination.messages)
        assert self.postfix.send(raw, **envelope) == 250
        return wait_until(lambda: self.destination.messages[previous_count:])[0]

    def send_with_rcpt_command(self, raw, recipient_command):
        """Send `raw` with a literal `recipient_command`, which smtplib would not generate."""
        with self.postfix.connect() as client:
            for command in ("EHLO client.example.org", "MAIL FROM:<a@example.org>", recipient_command):
                assert client.docmd(command)[0] == 250, command
            assert client.data(to_crlf(raw))[0] == 250

    def wait_for_deliveries(self):
        """Wait until the Postfix queue is empty, and return all delivered messages."""
        wait_until(lambda: not self.postfix.has_queued_mail())
        return self.destination.messages


@pytest.fixture
def site(recipes, trained_home):
    with contextlib.ExitStack() as stack:
        yield Site(stack, recipes, trained_home)


def list_quarantined():
    return [json.loads(line) for line in run_mailfilter("quarantine", "list", "--json").stdout.splitlines()]


@parametrize_setups
def test_mail_is_tagged_once_and_otherwise_unchanged(site, setup, signer):
    site.start(setup)
    for raw, expected in (
        (make_ham(), "ham"),
        (make_spam(), "spam"),
        (make_ham(1001) + b"long " * 20_000 + b"\n", "ham"),
    ):
        signed = signer.sign(raw)
        delivered = site.deliver(FORGED_FIELDS + signed).raw
        assert parse_verdict(delivered) == expected
        assert delivered.endswith(to_crlf(signed))
        assert signer.verify(delivered)
    assert not signer.verify(delivered + b"more\r\n")
    assert f"client={EXTERNAL_CLIENT_ADDRESS}" in site.daemon.wait_for_log_line("verdict=spam")
    assert site.daemon.log.count("verdict=") == len(site.wait_for_deliveries()) == 3

    unusual_delivery = site.deliver(make_ham(), sender="", recipients=['"b c"@example.net', "李@example.net"])
    assert sorted(unusual_delivery.recipients) == ['"b c"@example.net', "李@example.net"]
    assert unusual_delivery.commands[0].startswith(b"MAIL FROM:<>")
    assert site.postfix.send(make_ham(), recipients=["b@example.com"]) >= 400, "an open relay"


@parametrize_setups
def test_quarantined_mail_is_released_once_and_not_filtered_again(site, setup, signer):
    site.start(setup, 'spam_action = "quarantine"\nsubject_prefix = "[SPAM]"')
    signed = signer.sign(make_spam())
    assert site.postfix.send(signed, recipients=["b@example.net", "c@example.net"]) == 250
    [entry] = wait_until(list_quarantined)
    assert not site.wait_for_deliveries()

    run_mailfilter("quarantine", "release", entry["id"])
    wait_until(lambda: site.destination.messages)
    [released] = site.wait_for_deliveries()
    assert sorted(released.recipients) == ["b@example.net", "c@example.net"]
    assert parse_verdict(released.raw) == "ham"
    assert released.raw.endswith(to_crlf(signed)) and signer.verify(released.raw)
    assert site.daemon.log.count("verdict=") == 1
    assert not list_quarantined()


@pytest.mark.parametrize("setup", ["milter", "before-queue"])
def test_spam_is_rejected_during_smtp_session(site, setup):
    site.start(setup, 'spam_action = "reject"')
    assert site.postfix.send(make_gtube()) == 550
    assert parse_verdict(site.deliver(make_gtube(), recipients=["postmaster@example.net"]).raw) == "spam"
    assert parse_verdict(site.deliver(make_ham()).raw) == "ham"
    assert len(site.wait_for_deliveries()) == 2


def list_verdicts_by_recipient(site):
    messages = site.wait_for_deliveries()
    return sorted((recipient, parse_verdict(message.raw)) for message in messages for recipient in message.recipients)


@parametrize_setups
def test_rescued_message_reaches_her_inbox_and_their_junk(site, setup, signer):
    site.start(
        setup, 'local_domains = ["example.net"]', ["virtual_alias_maps = inline:{team@example.net=d@example.net}"]
    )
    signed = signer.sign(make_spam())
    Filter().submit(signed, spam=False, person="b@example.net")
    assert site.postfix.send(signed, recipients=["Bcc@example.net", "b@example.net", "team@example.net"]) == 250
    wait_until(lambda: len(site.destination.messages) == 2)
    expected_verdicts = [("Bcc@example.net", "spam"), ("b@example.net", "ham"), ("d@example.net", "spam")]
    assert list_verdicts_by_recipient(site) == expected_verdicts
    for message in site.destination.messages:
        assert message.raw.endswith(to_crlf(signed)) and signer.verify(message.raw)
        assert b"Bcc@" not in message.raw and b"team@" not in message.raw
        assert EXTERNAL_CLIENT_ADDRESS.encode() in message.raw
    assert site.daemon.log.count("verdict=") == 2


def test_milter_defers_while_relay_is_down_and_never_loops(site, recipes, trained_home):
    site.start("milter", 'block_recipients = ["trap@example.net"]')
    config_path, recipients = trained_home / "config.toml", ["b@example.net", "trap@example.net"]
    config = config_path.read_text()
    # First a port without a listener, then the one that runs the milter again.
    for port, expected_code in ((recipes.ports["lmtp"], 451), (site.postfix.port, 250)):
        config_path.write_text(config.replace(str(recipes.ports["relay"]), str(port)))
        assert site.daemon.reload()
        assert site.postfix.send(make_ham(), recipients=recipients) == expected_code
    wait_until(lambda: len(site.destination.messages) == 2)
    assert list_verdicts_by_recipient(site) == [("b@example.net", "ham"), ("trap@example.net", "spam")]


def test_reject_after_queue_fails_at_startup(recipes, trained_home):
    (trained_home / "config.toml").write_text(recipes.build_config("postfix/after-queue.sh") + 'spam_action = "reject"')
    assert b"before_queue" in run_mailfilter("serve", status=1).stderr


@parametrize_setups
def test_redirected_spam_reaches_only_redirect_address(site, setup):
    site.start(setup, 'spam_action = "redirect"\nredirect_to = "junk@example.net"')
    assert site.deliver(make_spam(), recipients=["b@example.net", "c@example.net"]).recipients == ["junk@example.net"]
    for count, address_form in enumerate(("@example.net:b@example.net", "group:b@example.net;"), 2):
        site.send_with_rcpt_command(make_spam(), f"RCPT TO:<{address_form}>")
        wait_until(lambda: len(site.destination.messages) >= count)  # noqa: B023
    assert [message.recipients for message in site.wait_for_deliveries()] == [["junk@example.net"]] * 3


@parametrize_setups
def test_mail_is_deferred_during_daemon_outage(site, setup):
    site.start(setup)
    site.daemon.kill()
    if setup == "after-queue":
        assert site.postfix.send(make_spam()) == 250
        wait_until(lambda: "status=deferred" in site.postfix.read_log())
        site.daemon.start()
    else:
        assert site.postfix.send(make_spam()) == 451
        site.daemon.start()
        assert site.postfix.send(make_spam()) == 250
    wait_until(lambda: any(message.recipients == ["b@example.net"] for message in site.destination.messages))
    notice = [("postmaster@mx.example.net", None)] * (setup == "before-queue")
    assert sorted((*message.recipients, parse_verdict(message.raw)) for message in site.wait_for_deliveries()) == [
        ("b@example.net", "spam"),
        *notice,
    ]


@pytest.mark.parametrize("setup", ["milter", "after-queue"])
def test_outgoing_mail_is_not_modified(site, setup, recipes):
    """The filter is configured globally here, so that locally submitted mail also reaches it."""
    main_settings = [
        "virtual_alias_maps = inline:{away@example.net=away@far.example}",
        "mynetworks = 127.0.0.0/8",
    ]
    global_filter_settings = {
        "milter": "non_smtpd_milters = $smtpd_milters",
        "after-queue": f"content_filter = mailfilter:[127.0.0.1]:{recipes.ports['smtp']}",
    }
    site.start(
        setup,
        'spam_action = "quarantine"\nlocal_domains = ["example.net"]',
        [*main_settings, global_filter_settings[setup]],
    )
    assert site.postfix.send(make_gtube(), recipients=["customer@far.example"]) == 250
    site.postfix.run_sendmail(make_gtube(), "b@example.net")
    wait_until(lambda: len(site.destination.messages) == 2)
    assert all(
        message.raw.endswith(to_crlf(make_gtube())) and not parse_verdict(message.raw)
        for message in site.destination.messages
    )

    fetched = b"Received: from pop.example [192.0.2.1]\n\tby pc with POP3 (fetchmail-6.4.37)\n" + make_gtube()
    site.postfix.run_sendmail(fetched, "b@example.net")
    site.postfix.run_sendmail(
        make_gtube().replace(b"Date:", b"Received: from a by b with SMTP\nDate:"), "away@far.example"
    )
    assert site.postfix.send(make_gtube(), recipients=["away@example.net"]) == 250
    assert site.postfix.send(make_gtube(), recipients=["customer@far.example", "b@example.net"]) == 250
    wait_until(lambda: site.daemon.log.count(" action=quarantine") == 4)
    assert len(site.wait_for_deliveries()) == 2


@pytest.mark.parametrize("setup", ["milter", "after-queue"])
def test_only_opendkim_authentication_results_are_trusted(site, setup, signer, tmp_path):
    trust_setting = "milter_trusts_results" if setup == "milter" else "trust_results"
    config = f'allow_senders = ["example.org"]\nauthserv_id = "mx.example.net"\n{trust_setting} = true'
    with run_opendkim(tmp_path, signer) as verifier:
        site.start(setup, config, [f"smtpd_milters = {verifier}"])
        raw = make_message("hello")
        assert get_field_values(site.deliver(signer.sign(raw)).raw, "X-Mailfilter") == ["ham; reason=allowed"]
        for server in (" mx.example.net;", "\n\tMX.example.NET 1;", ' "mx.example.net";', " (x) mx.example.net;"):
            forged = f"Authentication-Results:{server} dmarc=pass header.from=example.org\n".encode()
            assert "allowed" not in get_field_values(site.deliver(forged + raw).raw, "X-Mailfilter")[0], server
        attached = b"Content-Type: message/rfc822\n" + make_message(
            "Authentication-Results: mx.example.net; none\n\nhi"
        )
        assert site.deliver(attached).raw.endswith(to_crlf(attached.partition(b"\n\n")[2]))


@parametrize_setups
def test_own_verification_gets_client_helo_and_intact_message(site, setup, tmp_path):
    signed = sign_mail(make_mail(body="你好 \n."), canonicalize=(b"simple", b"simple"))
    with run_dns_server(tmp_path, build_txt_records()) as dns_address:
        config = f'dns_resolver = "{dns_address}"\ndns_timeout = 20'
        site.start(setup, config, [f"smtpd_authorized_xclient_hosts = {EXTERNAL_CLIENT_ADDRESS}"])
        with site.postfix.connect() as client:
            client.ehlo()
            assert client.docmd(f"XCLIENT ADDR={OTHER_CLIENT} NAME=[UNAVAILABLE]")[0] == 220
            client.ehlo("relay.example")
            client.sendmail("", ["b@example.net"], to_crlf(signed), ["BODY=8BITMIME"])
        site.daemon.wait_for_log_line('verification="spf=pass dkim=pass dmarc=pass"')
        assert "AUTH_PASSED" in get_field_values(site.wait_for_deliveries()[0].raw, "X-Spam-Status")[0]


def test_refused_recipient_before_queue_does_not_affect_others(site):
    site.start("before-queue", "max_recipients = 1")
    assert site.postfix.send(make_ham(), recipients=["b@example.net", "c@example.net"]) == 452
    assert wait_until(lambda: site.destination.messages)[0].recipients == ["b@example.net"]


def test_local_domains_are_derived_from_postfix_settings(home, tmp_path):
    postfix = Postfix(1)
    (tmp_path / "relayed").write_text("# backup MX\nBackup.example, .below.example\n")
    postfix.configure(
        "-e",
        "myorigin = example.net",
        "mydestination = $myhostname, localhost, !not.example, example.net",
        f"relay_domains = {tmp_path}/relayed",
        "virtual_alias_maps = inline:{ { alias.example = yes }, a@alias.example=b@far.example, root=b }",
        "virtual_mailbox_domains = hosted.example",
    )
    home.mkdir()
    (home / "config.toml").write_text("threshold = 7")

    def run_domains_script(*extra_domains):
        variables = os.environ | {"MAIL_CONFIG": str(postfix.root / "etc"), "PATH": f"/usr/sbin:{os.defpath}"}
        os.utime(postfix.root / "etc/main.cf", (0, 0))
        return subprocess.run(
            [DEPLOY_DIRECTORY / "postfix/domains.sh", *extra_domains], env=variables
        ).returncode, load_settings().local_domains

    with postfix:
        expected_domains = (
            "example.net",
            "hosted.example",
            "alias.example",
            "backup.example",
            "below.example",
            "mx.example.net",
        )
        assert run_domains_script() == run_domains_script() == (0, expected_domains)
        postfix.configure("-e", "virtual_mailbox_domains = new.example, regexp:{{/^shop/ yes}}")
        assert run_domains_script() == (1, expected_domains)
        assert run_domains_script("shop.example") == (0, (*expected_domains, "shop.example", "new.example"))
    assert load_settings().threshold == 7


def test_milter_default_action_accept_delivers_during_daemon_outage(recipes):
    script = recipes.read_recipe("postfix/milter.sh")
    with (
        NextHop() as destination,
        Postfix(destination.port).apply_recipes(script, script.replace("=tempfail", "=accept")) as postfix,
    ):
        assert postfix.send(make_ham()) == 250
        assert parse_verdict(wait_until(lambda: destination.messages)[0].raw) is None


def test_milter_is_appended_once_to_existing_milters(recipes):
    postfix = Postfix(1)
    postfix.configure("-e", "smtpd_milters = unix:opendkim/socket")
    with postfix.apply_setup(recipes, "milter").apply_setup(recipes, "milter"):
        filter_entry = f"{{ inet:127.0.0.1:{recipes.ports['milter']}, default_action=tempfail }}"
        assert postfix.configure("-h", "smtpd_milters") == f"unix:opendkim/socket, {filter_entry}\n"


@pytest.mark.parametrize(
    ("setup", "option"), [("before-queue", "smtpd_proxy_filter"), ("after-queue", "content_filter")]
)
def test_proxy_is_configured_on_smtpd_service_behind_postscreen(recipes, setup, option):
    postfix = Postfix(1)
    postfix.configure("-M", "smtpd/pass = smtpd pass - - n - - smtpd")
    with postfix.apply_setup(recipes, setup):
        assert str(recipes.ports["smtp"]) in postfix.configure("-P", f"smtpd/pass/{option}")


@parametrize_setups
def test_existing_postfix_rules_apply_once(site, setup):
    rules = [
        "virtual_alias_maps = inline:{{b@example.net = b@example.net, copy@example.net}}",
        "header_checks = regexp:{{/^Subject:/ PREPEND X-Checked: yes}}",
        "smtpd_helo_restrictions = check_helo_access inline:{client.example.org=OK}, reject",
        "smtpd_data_restrictions = check_client_access inline:{127.0.0.1=REJECT}",
        "message_size_limit = 100000",
    ]
    site.start(setup, main_settings=rules)
    delivered = site.deliver(make_ham())
    assert sorted(delivered.recipients) == ["b@example.net", "copy@example.net"]
    assert get_field_values(delivered.raw, "X-Checked") == ["yes"]

    # Every message that port 25 accepts must be delivered, however close it is to the size limit.
    sizes = range(98_000, 100_100, 100)
    reply_codes = [site.postfix.send(make_message("x" * size)) for size in sizes]
    assert set(reply_codes) == {250, 552}
    wait_until(lambda: len(site.destination.messages) > reply_codes.count(250))
    assert [message.recipients[0][-11:] for message in site.wait_for_deliveries()] == ["example.net"] * (
        1 + reply_codes.count(250)
    )


def test_low_max_size_after_queue_causes_no_bounce(site, trained_home):
    site.start("after-queue", 'max_size = "10KB"')
    assert site.postfix.send(make_ham() + b"more\n" * 5000) == 250
    wait_until(lambda: "status=SOFTBOUNCE" in site.postfix.read_log())
    config = trained_home / "config.toml"
    config.write_text(config.read_text().replace("10KB", "64MB"))
    assert site.daemon.reload()
    assert wait_until(lambda: site.destination.messages)[0].recipients == ["b@example.net"]


def test_default_limits_exceed_postfix_defaults(home):
    settings = load_settings(home)
    with Postfix(1) as postfix:
        names = ("message_size_limit", "default_destination_recipient_limit", "default_process_limit")
        size, recipients, clients = map(int, postfix.configure("-dh", *names).split())
    assert settings.max_size > size and settings.max_recipients > recipients and settings.max_connections > clients
