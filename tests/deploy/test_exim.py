"""deploy/exim, on a real Exim."""

import re

import pytest

from tests.deploy.messages import (
    FORGED_FIELDS,
    get_field_values,
    make_gtube,
    make_ham,
    make_spam,
    parse_verdict,
    read_maildir,
)
from tests.support.exim import Exim


@pytest.fixture
def exim(trained_host):
    trained_host.configure(trained_host.recipes.build_config("exim/main.conf"))
    return Exim(trained_host)


def enable_acl_statement(exim, verb):
    statement = re.search(rf"(?m)^#{verb} .*\n(#  .*\n)+", text := exim.acl_path.read_text())[0]
    exim.acl_path.write_text(text.replace(statement, re.sub("(?m)^#", "", statement)))


def test_exim_writes_same_fields_as_filter_command(exim, host, signer):
    host.start_daemon()
    for raw, expected in ((make_ham(), "ham"), (make_spam(), "spam"), (make_gtube(), "spam")):
        signed = signer.sign(raw)
        assert exim.send(FORGED_FIELDS + signed) == 250
        delivered = read_maildir(exim.maildir)[-1]
        assert parse_verdict(delivered) == expected
        assert delivered.endswith(signed) and signer.verify(delivered)
        refiltered = host.run("mailfilter filter", stdin=delivered).stdout
        for name in ("X-Mailfilter", "X-Spam-Status", "X-Spam-Level"):
            assert get_field_values(delivered, name) == get_field_values(refiltered, name)

    enable_acl_statement(exim, "deny")
    for outgoing in ({"recipient": "c@far.example"}, {"client": ""}, {"client": "-oMa 127.0.0.2 -oMaa plain -oMai li"}):
        assert exim.send(make_gtube(), **outgoing) == 250
        assert parse_verdict(read_maildir(exim.maildir)[-1]) is None, outgoing
    assert exim.send(make_gtube(), "c@a.relayed.example") == 550
    assert '["example.net", "relayed.example", "mx.example.net"]' in host.run("deploy/exim/domains.sh").stdout.decode()


def test_previous_filter_fields_are_kept_while_untrained_or_in_shadow_mode(host):
    host.configure(
        host.recipes.build_config("exim/main.conf") + 'allow_senders = ["example.org"]\nallow_networks = ["127.0.0.3"]'
    )
    exim, daemon = Exim(host), host.start_daemon()
    enable_acl_statement(exim, "deny")

    def send_and_get_fields(raw, **client):
        assert exim.send(raw, **client) == 250
        return [get_field_values(read_maildir(exim.maildir)[-1], name) for name in ("X-Spam-Flag", "X-Mailfilter")]

    assert send_and_get_fields(FORGED_FIELDS + make_ham()) == [["YES"], ["unsure; reason=untrained"]]
    assert send_and_get_fields(FORGED_FIELDS + make_ham(), client="-oMa 127.0.0.3") == [[], ["ham; reason=allowed"]]
    host.configure("shadow = true")
    assert daemon.reload()
    assert send_and_get_fields(b"X-Spam-Flag: NO\n" + make_gtube()) == [["NO"], ["spam; reason=gtube"]]


def test_daemon_outage_passes_or_defers_mail(exim):
    enable_acl_statement(exim, "deny")
    assert (
        exim.send(FORGED_FIELDS.replace(b"YES", b"NO") + make_spam()) == exim.send(FORGED_FIELDS + make_spam()) == 250
    )
    enable_acl_statement(exim, "defer")
    assert exim.send(make_spam()) == 451
    passed, flagged = read_maildir(exim.maildir)
    assert parse_verdict(passed) is None
    assert (get_field_values(flagged, "X-Spam-Flag"), get_field_values(flagged, "X-Mailfilter")) == (["YES"], [])


def test_reject_exempts_ham_and_postmaster(exim, host):
    host.start_daemon()
    enable_acl_statement(exim, "deny")
    enable_acl_statement(exim, "defer")
    codes = [exim.send(make_gtube()), exim.send(make_gtube(), "Postmaster@example.net"), exim.send(make_ham())]
    assert codes == [550, 250, 250]
    assert list(map(parse_verdict, read_maildir(exim.maildir))) == ["spam", "ham"]
