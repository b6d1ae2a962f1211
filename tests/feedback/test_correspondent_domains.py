"""Look-alikes of the domains that the site writes to."""

from mailfilter.feedback.correspondents import parse_sent_message
from tests.feedback.messages import ANN, BOB, get_decision, make_message_from

CORRESPONDENT_DOMAINS = (
    "harbor-trading.com mail.huaxin.com.cn acme.com sister-firm.com sisterfirm.com gmail.com githubb.com sz-huaxin8.com"
)
LOOKALIKE = "Li <li@harbor-tradlng.com>"
EXPECTED_SIGNALS = {
    "lookalike_correspondent": """
        harbor-tradlng.com harb0r-trading.net harbortrading.com harbor-tradings.com harbor-tradng.com
        harbor-tarding.com harbor-treding.com mail.harbor-treding.com harbor-trading.co harbor-trading-com.net
        harbor-trading.com.pay.example har.bor-trading.com acrne.com xn--cme-5cd.com
    """,
    "similar_correspondent": """
        harbor-trading.net harbor-trading-billing.com huaxing.com.cn acme-inc.com ac-me.com sh-huaxin8.com
        sz-huaxin9.com
    """,
    "": """
        harbor-trading.com eu.harbor-trading.com harbor-trading.de harbor-trading.com.cn harbor-shipping.com
        huaxin.com acne.com acme.net sisterfirm.com grnail.com github.com
    """,
}


def record_correspondents(engine):
    recipients = [f"li@{domain}".encode() for domain in CORRESPONDENT_DOMAINS.split()]
    engine.record_sent([parse_sent_message(f"From: {ANN}\n\nhi".encode(), recipients)])


def test_signal_for_each_kind_of_domain(site_filter, home):
    record_correspondents(site_filter)
    for expected, domains in EXPECTED_SIGNALS.items():
        for domain in domains.split():
            signals = site_filter.decide(make_message_from(1000, f"x@{domain}", dmarc="pass")).tag.signals
            assert "".join(name for name in signals if name.endswith("_correspondent")) == expected, domain
    assert b"harbor" not in (home / "people.sqlite").read_bytes()


def test_lookalike_loses_signal_once_established(site_filter):
    raw = make_message_from(1000, LOOKALIKE, dmarc="pass")
    baseline = site_filter.check(raw).score
    record_correspondents(site_filter)
    assert site_filter.check(raw).score >= baseline + 18
    for number in (1001, 1002):
        site_filter.learn(make_message_from(number, LOOKALIKE, dmarc="pass"), spam=False)
    assert "lookalike_correspondent" not in site_filter.decide(raw).tag.signals


def test_rescue_of_unauthenticated_lookalike_holds_for_recipient(site_filter):
    record_correspondents(site_filter)
    site_filter.learn(make_message_from(1000, LOOKALIKE), spam=False, person=ANN)
    raw = make_message_from(1001, LOOKALIKE, spam=True)
    assert [get_decision(site_filter, raw, user)[0] for user in (ANN, BOB)] == ["ham", "spam"]
