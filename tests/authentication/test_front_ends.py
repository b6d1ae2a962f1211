"""Each front end verifies new mail, and the commands for old mail use what delivery recorded."""

import json

from mailfilter import Filter
from mailfilter.message.excerpt import unpack_excerpt
from tests.authentication.zones import ACCESS_KEY, AUTHORIZED_CLIENT, LISTED_CLIENT, OTHER_CLIENT, make_mail, sign_mail
from tests.support.commands import run_mailfilter
from tests.support.daemon import Daemon, send_spamd_request
from tests.support.dns import create_dns_proxy
from tests.support.mail import make_sample


def format_trace(client, sender="x@vendor.example"):
    return (
        f"Return-Path: <{sender}>\nReceived: from a.test (a.test [{client}]) by mx.site.example with ESMTP\n".encode()
    )


def write_config(home, dns_address, extra=""):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(f'dns_resolver = "{dns_address}"\nlocal_domains = ["site.example"]\n{extra}')


def list_training_signals(raw):
    return unpack_excerpt(Filter().build_example(raw, spam=False).excerpt).signals.split()


def test_proxy_spamd_and_filter_verify_without_logging_access_key(dns_address, home, hop):
    write_config(home, dns_address, f'ip_blocklists = ["{ACCESS_KEY}.keyed.test"]\ndns_timeout = 20')
    with Daemon("--relay", hop.address, protocols="smtp spamd") as daemon:
        with daemon.connect() as client:
            client.send_command(f"XFORWARD ADDR={LISTED_CLIENT} HELO=a.test")
            client.send(make_mail("site.example"), "", ["b@site.example"])
        assert b"IP_LISTED" in hop.messages[0].raw and b"OWN_DOMAIN_FORGED" in hop.messages[0].raw
        assert "spf=none dmarc=fail listed=***.keyed.test" in daemon.wait_for_log_line("way=smtp")
        raw = format_trace(AUTHORIZED_CLIENT) + make_mail()
        assert b"AUTH_PASSED" in send_spamd_request(daemon.ports["spamd"], "SYMBOLS", raw)[1]
        assert b"AUTH_PASSED" in run_mailfilter("filter", stdin=raw).stdout
    assert ACCESS_KEY not in daemon.log + hop.messages[0].raw.decode()


def test_filter_waits_for_daemon_during_dns_timeout(dns_address, home):
    with create_dns_proxy(dns_address, dropped_labels=[""]) as proxy:
        write_config(home, proxy.address, "dns_timeout = 2.5")
        with Daemon():
            assert run_mailfilter("filter", stdin=make_mail()).stdout.endswith(make_mail())
    # The query and its retransmission. A client that gave up would have repeated both.
    assert proxy.queried_names == ["_dmarc.vendor.example"] * 2


def test_old_mail_uses_recorded_results_without_queries(dns_address, home, tmp_path):
    with create_dns_proxy(dns_address) as proxy:
        write_config(home, proxy.address, 'allow_senders = ["vendor.example"]\ndomain_blocklists = ["domain.test"]')
        unsigned = make_mail(body="See https://listed.example/")
        delivered = run_mailfilter("filter", stdin=format_trace(OTHER_CLIENT) + sign_mail(unsigned)).stdout
        proxy.queries.clear()
        assert {"auth_passed", "domain_listed"} <= set(list_training_signals(delivered))
        (path := tmp_path / "delivered.eml").write_bytes(delivered)
        for command in (["classify"], ["classify", "--for", "b@site.example"], ["explain"]):
            assert json.loads(run_mailfilter(*command, "--json", path).stdout)["reason"] == "allowed"
        tag = delivered[: delivered.index(b"Return-Path")]
        for forged in (tag + unsigned, delivered.replace(b"See", b"Pay at")):
            assert "auth_passed" not in list_training_signals(forged)
    assert proxy.queries == []


def test_new_mail_ignores_records_and_explain_adds_none(dns_address):
    signed = sign_mail(make_mail())
    assert b"dkim=pass dmarc=pass" in run_mailfilter("explain", "--dns-resolver", dns_address, stdin=signed).stdout
    assert "auth_passed" not in list_training_signals(signed)
    run_mailfilter("filter", "--dns-resolver", dns_address, stdin=signed)
    assert "auth_passed" in list_training_signals(signed)
    assert "auth_passed" not in Filter().process(signed).decision.tag.signals


def test_sort_uses_dkim_alone(dns_address, trained_filter, home, tmp_path):
    write_config(home, dns_address, 'allow_senders = ["vendor.example"]')
    for folder in ("", ".Junk"):
        for subdirectory in ("cur", "new", "tmp"):
            (tmp_path / "Maildir" / folder / subdirectory).mkdir(parents=True)
    spam = make_sample(900, spam=True, purity=0.9).replace(b"a@example.org", b"billing@vendor.example")
    signed, unsigned = format_trace(OTHER_CLIENT) + sign_mail(spam), format_trace(OTHER_CLIENT) + spam + b"cash\n"
    (tmp_path / "Maildir/new/1.host").write_bytes(signed)
    (tmp_path / "Maildir/new/2.host").write_bytes(unsigned)
    run_mailfilter("sort", tmp_path / "Maildir")
    assert [path.read_bytes() for path in tmp_path.glob("Maildir/.Junk/*/*.host*")] == [unsigned]
    assert "auth_passed" in list_training_signals(signed)
    assert "auth_failed" not in list_training_signals(unsigned)
