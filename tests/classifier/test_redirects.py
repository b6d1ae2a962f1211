"""Wrapped links are decoded offline, and a wrapper that only hints at its destination earns no credit."""

from base64 import b64encode
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mailfilter.classifier.signals.links import list_origins_by_domain
from mailfilter.message.html.links import Anchor
from tests.classifier.phishing_pairs import make_mail
from tests.classifier.test_signals import SHOP, detect_signal_names
from tests.message.attachment_builders import make_message_with_attachment
from tests.support.commands import run_mailfilter
from tests.training.helpers import run_json

_CREDIT_SIGNALS = {"links_home", "links_only_home", "links_confirmed", "links_established", "links_popular"}
_DECODABLE_URLS = [
    "https://www.google.com/amp/s/www.my-site.example/a",
    "https://google.co.uk/amp/my-site.example",
    "https://www.google.com.hk/url?x=https://decoy.example&q=https%3A%2F%2Fmy-site.example&sa=D",
    "https://maps.google.de/url?q=decoy.example&url=https://my-site.example/",
    "https://www.google.com/url?q=amp/s/my-site.example",
    "https://googleweblight.com/i?u=my-site.example/a",
    "https://googleweblight.com/?lite_url=https://my-site.example/",
    "https://x.cdn.ampproject.org/c/s/my-site.example/a",
    "https://www-my--site-example.translate.goog/a",
    f"https://eu.protection.sophos.com/?d=decoy.example&u={b64encode(b'https://my-site.example/').decode()}",
    "https://urldefense.com/v3/__https://www.google.com/url?sa=t&q=https://my-site.example/__;!!x",
    "https://eu.safelinks.protection.outlook.com/?url=" + quote("https://google.fr/url?a=b&q=https://my-site.example"),
]
_HINTING_URLS = [
    "https://protect-eu.mimecast.com/s/abc?domain={}",
    "https://url.uk.m.mimecastprotect.com/s/abc?domain={}",
    "https://eu.protection.sophos.com/?d={}&u=opaque",
    "https://url.emailprotection.link/?abc&x=https://{}",
    "https://www.google.com/url?q=https://{}&url=https://other.example",
]


def list_domains(url):
    return list(list_origins_by_domain([Anchor(url, "")], ()))


def detect_link_signals(*urls):
    return detect_signal_names(make_mail(SHOP, dmarc="pass", links=[(url, "Open") for url in urls]))


@pytest.mark.parametrize("url", _DECODABLE_URLS)
def test_wrapped_link_yields_destination(url):
    assert list_domains(url) == ["my-site.example"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://www.google.com/search?q=a.example", "google.com"),
        ("https://google.example/amp/a.test", "google.example"),
    ],
)
def test_other_link_is_not_unwrapped(url, expected):
    assert list_domains(url) == [expected]


@pytest.mark.parametrize("template", _HINTING_URLS)
def test_hinted_domain_earns_penalties_but_no_credit(template):
    assert list_domains(template.format("lumen.example")) == ["lumen.example"]
    assert not detect_link_signals(template.format("lumen.example")) & _CREDIT_SIGNALS
    assert not detect_link_signals(template.format("wikipedia.org")) & _CREDIT_SIGNALS
    assert {"link_shortened", "links_away"} <= detect_link_signals(template.format("bit.ly"))


def test_undecodable_wrapper_earns_no_credit_and_is_not_external():
    wrapped = "https://protect-eu.mimecast.com/s/abc"
    assert not detect_link_signals(wrapped) & {*_CREDIT_SIGNALS, "links_away"}
    assert detect_link_signals(wrapped, "https://lumen.example/") & _CREDIT_SIGNALS == {"links_home"}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from(_DECODABLE_URLS + _HINTING_URLS), st.integers(25, 90), st.text("/?&=%_-.:[#aé"))
def test_malformed_wrapper_yields_one_domain(url, length, suffix):
    assert len(list_domains(url[:length] + suffix)) == 1


def test_explain_lists_link_domains_with_origins():
    raw = make_message_with_attachment("a.rtf", rb"{\rtf1 https://a.example/ https://b.example/}")
    raw = raw.replace(b"hello", b"https://www.google.com/amp/s/b.example/")
    explanation = run_json("explain", stdin=raw)
    assert explanation["links"] == ["a.example", "b.example"]
    assert explanation["link_origins"] == [
        {"domain": "a.example", "origins": ["document"]},
        {"domain": "b.example", "origins": ["body", "document"]},
    ]
    assert b"b.example body, document" in b" ".join(run_mailfilter("explain", stdin=raw).stdout.split())
