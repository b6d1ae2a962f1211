"""The signals of links that come from QR codes."""

from pathlib import Path

import pytest

from mailfilter.config.settings import Settings
from mailfilter.extraction import extract_excerpt
from mailfilter.message.parsing import MessageParser
from tests.classifier.phishing_pairs import AUTHSERV_ID, make_mail
from tests.message.media_builders import make_qr_png


def extract_with_code(payload):
    files = [("code.png", make_qr_png(payload))]
    raw = make_mail("Mei <mei@shop.example>", dmarc="pass", links=[("mailto:mei@shop.example", "Mei")], files=files)
    return extract_excerpt(MessageParser(raw), raw, None, Settings(Path(), authserv_id=AUTHSERV_ID))


@pytest.mark.parametrize(
    ("payload", "domain"),
    [
        ("http://weixin.qq.com/r/abc", "qq.com"),
        ("https://u.wechat.com/abc", "wechat.com"),
        ("HTTPS://QR.ALIPAY.COM/ABC", "alipay.com"),
        ("https://dppt.beijing.chinatax.gov.cn:8443/v/2_1", "chinatax.gov.cn"),
    ],
)
def test_contact_or_payment_code_adds_its_domain_and_is_not_external(payload, domain):
    excerpt = extract_with_code(payload)
    assert excerpt.link_domains == domain
    baseline_signals = set(extract_with_code("ticket 1234").signals.split())
    assert set(excerpt.signals.split()) == baseline_signals | {"qr_code", "links_popular"}


def test_code_for_sender_domain_is_not_external():
    signals = extract_with_code("https://tickets.shop.example/1234").signals.split()
    assert "qr_code" in signals
    assert not {"qr_code_external", "links_away"} & set(signals)


@pytest.mark.parametrize(
    "payload",
    ["https://scan.example/", "https://weixin.qq.com.scan.example/", "https://weixin.qq.com:1@scan.example/"],
)
def test_other_code_is_external_link(payload):
    excerpt = extract_with_code(payload)
    assert excerpt.link_domains == "scan.example"
    assert {"qr_code", "qr_code_external", "links_away"} <= set(excerpt.signals.split())


@pytest.mark.parametrize("payload", ["https://qrco.de/abc12", "https://www.linkedin.com/in/mei"])
def test_qr_link_is_excluded_from_body_link_signals(payload):
    signals = set(extract_with_code(payload).signals.split())
    assert "qr_code_external" in signals
    assert not {"links_few", "brief_pitch", "link_shortened"} & signals


@pytest.mark.parametrize(
    ("payload", "expected_domains"), [("TKT8841.ABCD", ""), ("TKT8841.ABCD/a.com", ""), ("QRCO.DE/abc12", "qrco.de")]
)
def test_payload_without_scheme_requires_public_suffix(payload, expected_domains):
    assert extract_with_code(payload).link_domains == expected_domains
