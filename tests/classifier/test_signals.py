"""Signal detection, and the signals' effect on verdicts."""

import re
from base64 import b64encode
from pathlib import Path
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mailfilter import Filter
from mailfilter.classifier.features import extract_features
from mailfilter.classifier.margins import score_content
from mailfilter.classifier.model import Model
from mailfilter.classifier.novelty import compute_novelty
from mailfilter.classifier.parameters import PARAMETERS
from mailfilter.classifier.scoring import classify_features
from mailfilter.classifier.second_stage import SecondStage
from mailfilter.classifier.signals.evidence import AuthenticationStatus, collect_evidence
from mailfilter.classifier.signals.table import (
    AUTHENTICATED_SIGNALS,
    FORGERY_SIGNALS,
    PHISHING_SIGNALS,
    SIGNALS,
    SIGNALS_BY_NAME,
    detect_signals,
)
from mailfilter.classifier.svm import LabeledBatch, SvmSolver
from mailfilter.config.loading import load_settings
from mailfilter.demo.sample import load_training_mail
from mailfilter.extraction import extract_excerpt
from mailfilter.message.attachments.extraction import AttachedFile
from mailfilter.message.excerpt import Excerpt, pack_excerpt, unpack_excerpt
from mailfilter.message.html.links import Anchor
from mailfilter.message.parsed import ParsedMessage
from mailfilter.message.parsing import MessageParser
from mailfilter.text.tokenizer import TokenizerConfig
from tests.classifier.phishing_pairs import LOCAL_DOMAIN, PAIRS, SETTINGS, make_mail, make_zip
from tests.support.mail import make_sample

SHOP = "Lumen <news@lumen.example>"


def extract_from_raw(raw, feedback_signals=()):
    return extract_excerpt(MessageParser(raw), raw, None, load_settings(flags=SETTINGS), feedback_signals)


def detect_signal_names(raw, feedback_signals=()):
    return set(extract_from_raw(raw, feedback_signals).signals.split())


def make_link_mail(target, link_text="Open", sender=SHOP):
    return make_mail(sender, links=[(target, link_text)])


def make_attachment_mail(name, content=b"data"):
    return make_mail(SHOP, files=[(name, content)])


def fit_model(ham, spam):
    """Return a model fitted to these excerpts, with a typical second stage."""
    model = Model.create_empty(TokenizerConfig("rjieba", ""))
    batch = LabeledBatch(extract_features(ham + spam, model.tokenizer), np.arange(len(ham + spam)) >= len(ham))
    model.update_word_counts(batch.features, batch.is_spam)
    SvmSolver(model, [batch]).fit_incrementally()
    # A score of 5.0 is a margin of 0.4 for familiar mail, and 0.6 for novel mail.
    second_stage = SecondStage(bias=PARAMETERS.spam_log_odds - 4, slope=10, novelty_weight=-2)
    model.metadata = model.metadata._replace(second_stage=second_stage)
    return model


def classify_raw(model, raw):
    return classify_features(model, extract_features([extract_from_raw(raw)], model.tokenizer), "default", 5.0)[0]


@pytest.fixture(scope="module")
def demo_excerpts():
    """The demo's ham and spam."""
    return [
        [extract_from_raw(sample.raw) for sample in load_training_mail() if sample.spam == spam]
        for spam in (False, True)
    ]


SIGNAL_CASES = [
    ("auth_passed", make_mail(SHOP, dmarc="pass")),
    ("auth_failed", make_mail(SHOP, dmarc="fail", authserv_id="anyone.example")),
    ("own_domain", make_mail(f"hr@pay.{LOCAL_DOMAIN}", dmarc="pass")),
    ("own_domain_forged", make_mail(f"hr@{LOCAL_DOMAIN}", dmarc="fail")),
    *[
        ("lookalike_sender", make_mail(f"hr@{domain}"))
        for domain in (
            "northw1nd.example",
            "northvvind.example",
            "nortwhind.example",
            "north-wind.example",
            "northwinds.example",
            "northwind-hr.example",
            "northwind.example.evil.example",
            "n\u043erthwind.example".encode("idna").decode(),
            "nörthwínd.example".encode("idna").decode(),
        )
    ],
    ("lookalike_sender", make_mail("a@north.wind.example")),
    *[("similar_sender", make_mail(f"a@northwind.{tld}")) for tld in ("top", "tk", "github.io")],
    (
        "links_confirmed",
        make_mail("system@notice.aliyun.com", dmarc="pass", links=[("https://www.aliyun.com/", "Open")]),
    ),
    ("reply_to_free_mail", make_mail(SHOP, Reply_To="a@vip.163.com")),
    ("name_has_own_domain", make_mail(f'"{LOCAL_DOMAIN} help desk" <a@b.example>')),
    ("name_has_own_domain", make_mail(f'"来自{LOCAL_DOMAIN}管理员" <a@b.example>')),
    ("name_has_address", make_mail('"billing@harbour.example" <a@b.example>')),
    ("name_matches", make_mail(SHOP)),
    ("name_differs", make_mail("Harbour Bank <a@b.example>")),
    ("name_decorated", make_mail("Prize 🎁 <a@b.example>")),
    ("address_random", make_mail("a@9x4uoqb4gy.example")),
    ("address_invalid", make_mail("Notice <notice@parcels>")),
    ("reply_elsewhere", make_mail(SHOP, Reply_To="a@b.example")),
    ("reply_to_free_mail", make_mail("a@gmail.com", Reply_To="b@gmail.com")),
    ("reply_without_thread", make_mail(SHOP, "Re: Invoice", f"Pay now.\n\nFrom: Tom <tom@{LOCAL_DOMAIN}>")),
    ("links_home", make_link_mail("https://shop.lumen.example/")),
    (
        "links_only_home",
        make_link_mail("https://eu.safelinks.protection.outlook.com/?url=https%3A%2F%2Flumen.example&d=1"),
    ),
    ("links_confirmed", make_mail(SHOP, dmarc="pass", links=[("https://lumen.example/", "Open")])),
    ("link_to_ip", make_link_mail("https://www.google.com/url?q=http://203.0.113.9/a&sa=D")),
    ("links_away", make_link_mail("https://lumen.example@b.example/")),
    ("links_away", make_link_mail("https://b.example\\@lumen.example/")),
    ("links_few", make_link_mail("https://b.example/")),
    ("links_many", make_mail(SHOP, links=[(f"https://b.example/{page}", "Open") for page in range(5)])),
    ("brief_pitch", make_link_mail("https://b.example/")),
    ("link_misleads", make_link_mail("https://b.example/", "www.harbour.example")),
    ("link_misleads", make_link_mail("https://click.b.example/", f"https://{LOCAL_DOMAIN}/pay")),
    ("link_misleads", make_link_mail("https://urldefense.com/v3/__https://b.example/__;!!x", "harbour.com")),
    ("link_lookalike", make_link_mail(f"https://{LOCAL_DOMAIN}.b.example/")),
    ("link_mixed_script", make_link_mail("https://h\u0430rbour.example/")),
    ("link_to_ip", make_link_mail("http://203.0.113.9:8080/")),
    ("link_to_ip", make_link_mail("http://0xcb007109/")),
    ("link_to_ip", make_link_mail("http://[2001:db8::1]/")),
    ("link_shortened", make_link_mail("https://urldefense.proofpoint.com/v2/url?u=https-3A__bit.ly_abc&d=1")),
    ("link_shared_hosting", make_link_mail("https://anyone.github.io/")),
    ("macros", make_attachment_mail("prices.xlsm")),
    ("archived_page", make_attachment_mail("form.zip", make_zip("sign-in.html"))),
    ("domain_in_text", make_mail(SHOP, text="Thanks for shopping at Lumen.")),
    ("long_text", make_mail(SHOP, text="会议纪要如下。" * 60)),
    ("html_only", b"From: a@b.example\nContent-Type: text/html\n\n<p>Hello</p>"),
    ("image_only", b"From: a@b.example\nContent-Type: text/html\n\n<img src='https://c.example/a.png'>"),
    ("document_only", make_attachment_mail("notice.pdf")),
    ("program", make_attachment_mail("setup.EXE. ")),
    ("double_extension", make_attachment_mail("order.pdf   .scr")),
    ("double_extension", make_attachment_mail("order\u202efdp.exe")),
    ("archived_program", make_attachment_mail("order.zip", make_zip("order.js"))),
    ("archived_program", make_mail(SHOP, files=[("a.zip", make_zip("a.js")), ("logo.png", b"1"), ("seal.png", b"2")])),
    ("archived_program", make_attachment_mail("order.exe.gz")),
    ("password_form", PAIRS["remittance"].phishing),
    ("disguised_letters", make_mail(SHOP, "Your Am\u0430zon acc\u043eunt")),
]
LEGITIMATE_CASES = {
    "a number at QQ": make_mail("小王 <2847561930@qq.com>", "周末", "照片晚点发你", dmarc="pass"),
    "a number as a name": make_mail('"2847561930" <2847561930@qq.com>'),
    "a phone number in a name": make_mail("王经理 13800138000 <wang@contoso.example>"),
    "a number at 163": make_mail("13800138000@163.com", dmarc="pass", files=[("简历.pdf", b"%PDF")]),
    "a list's broken signature": make_mail(
        f"ann@{LOCAL_DOMAIN}", dmarc="fail", List_Id="<t.b.example>", Reply_To="t@b.example"
    ),
    "our domain with no results": make_mail(f"ann@{LOCAL_DOMAIN}"),
    "a click tracker": make_link_mail("https://x.us1.list-manage.com/track/click?u=1", "www.harbour.example"),
    "a gateway": make_link_mail("https://protect-eu.mimecast.com/s/abc", "www.harbour.example"),
    "a file's name as a link": make_link_mail("https://code.example/setup.py", "setup.py"),
    "our own page at a hosting service": make_link_mail("https://north-wind.github.io/"),
    "a host on our own network": make_link_mail("http://192.168.1.20/"),
    "a Chinese host name": make_link_mail("https://例子a.中国/"),
    "a sharing service": make_mail(f'"ann@{LOCAL_DOMAIN} via Drive" <share@drive.example>'),
    "a sharing service, in brackets": make_mail(f'"ann@{LOCAL_DOMAIN} (via Drive)" <share@drive.example>'),
    "a QQ mailbox's other address": make_mail('"12345678@qq.com" <ann@foxmail.com>'),
    **{
        f"a link rewritten to {start}": make_link_mail(
            f"https://{start}https://b.example/a{end}", "https://b.example/a"
        )
        for start, end in [
            ("www.google.com/url?q=", "&sa=D"),
            ("protect.checkpoint.com/v2/___", "___.YzJ"),
            ("cn01.safelinks.protection.partner.outlook.cn/?url=", "&data=1"),
        ]
    },
    "one's own address as a name": make_mail('"ann@b.example" <ann@b.example>'),
    "a branch in another country": make_mail("sales@northwind.com.cn"),
    "a traced picture": make_attachment_mail("logo.png.svg", b"<svg/>"),
    "a tenant of a service": make_mail("help@northwind.helpdesk.example"),
    "source code": make_attachment_mail("site.zip", make_zip("a.js", "b.js", "index.html", "style.css")),
    "a version in a name": make_attachment_mail("report.v2.final.pdf"),
}


@pytest.mark.parametrize(("name", "raw"), SIGNAL_CASES, ids=[name for name, _ in SIGNAL_CASES])
def test_signal_fires(name, raw):
    assert name in detect_signal_names(raw)


@pytest.mark.parametrize("case", LEGITIMATE_CASES)
def test_legitimate_mail_has_no_phishing_signal_and_passes_untrained(case):
    assert not detect_signal_names(LEGITIMATE_CASES[case]) & {*PHISHING_SIGNALS, "address_random", "name_decorated"}
    assert Filter(settings=load_settings(flags=SETTINGS)).check(LEGITIMATE_CASES[case]) == (
        0.0,
        "unsure",
        "untrained",
        "",
    )


def test_reply_to_recipient_group_raises_no_signal():
    assert not detect_signal_names(make_mail(SHOP, To="Club <club@groups.msn.com>", Reply_To="club@groups.msn.com")) & {
        "reply_elsewhere",
        "reply_to_free_mail",
    }


def test_credit_requires_trusted_authentication():
    assert not detect_signal_names(make_mail(f"hr@{LOCAL_DOMAIN}", dmarc="pass", authserv_id="anyone.example")) & {
        "auth_passed",
        "own_domain",
    }
    assert "correspondent" not in detect_signal_names(make_mail(SHOP), ["correspondent"])
    assert "correspondent" in detect_signal_names(make_mail(SHOP, dmarc="pass"), ["correspondent"])
    assert "own_domain_forged" not in detect_signal_names(
        make_mail(f"hr@{LOCAL_DOMAIN}", dmarc="fail", authserv_id="anyone.example")
    )


def test_phishing_gets_no_credit_for_sender_controlled_signals():
    credited = {name for name in detect_signal_names(PAIRS["mailbox"].phishing) if SIGNALS_BY_NAME[name].points < 0}
    assert credited == AUTHENTICATED_SIGNALS


@pytest.mark.parametrize("resembles", ["nothing", "ham", "spam"])
def test_phishing_is_spam_and_legitimate_counterpart_is_not(demo_excerpts, resembles):
    """Holds even if the pair's text was learned, from other senders, as ham or as spam."""
    ham, spam = demo_excerpts
    legitimate = [extract_from_raw(pair.legitimate) for pair in PAIRS.values()]
    similar = [
        known._replace(subject=item.subject, text=item.text) for known, item in zip(spam, legitimate, strict=False)
    ]
    if resembles == "ham":
        similar = [
            item._replace(header=known.header, link_domains="") for known, item in zip(ham, similar, strict=False)
        ]
    # The legitimate senders are established by the site's history.
    history = [
        excerpt._replace(sender=item.sender, signals="auth_passed")
        for excerpt, item in zip(ham, legitimate * 2, strict=False)
    ]
    model = fit_model(
        ham[len(history) :] + history + similar * (resembles == "ham"), spam + similar * (resembles == "spam")
    )
    verdicts = {name: [classify_raw(model, raw) for raw in pair] for name, pair in PAIRS.items()}
    junked = {name: [item.verdict == "spam" for item in pair] for name, pair in verdicts.items()}
    assert junked == {name: [True, False] for name in PAIRS}, verdicts


def test_untrained_spam_verdict_requires_several_signals():
    engine = Filter(settings=load_settings(flags=SETTINGS))
    explanation = engine.explain(PAIRS["subsidy"].phishing)
    assert (explanation.verdict.verdict, explanation.verdict.reason) == ("spam", "signals")
    assert 5 <= explanation.verdict.score < 15
    assert sum(explanation.parts.values()) == pytest.approx(explanation.verdict.score)
    assert {"auth_failed", "own_domain_forged"} <= {signal.name for signal in explanation.signals}
    assert {
        engine.check(raw).reason
        for raw in [make_mail("hr@n0rthwind.example"), *[pair.legitimate for pair in PAIRS.values()]]
    } == {"untrained"}


def test_bayes_scorer_ignores_signals(trained_filter):
    engine = Filter(settings=load_settings(flags=SETTINGS | {"scorer": "bayes"}))
    assert engine.check(make_mail(f"hr@{LOCAL_DOMAIN}", dmarc="fail")) == engine.check(
        make_mail(f"hr@{LOCAL_DOMAIN}", dmarc="pass")
    )
    assert engine.explain(make_mail(f"hr@{LOCAL_DOMAIN}", dmarc="fail")).signals == []


def test_link_domain_is_learned(demo_excerpts):
    ham, spam = demo_excerpts
    model = fit_model(ham, [excerpt._replace(link_domains="bad.example") for excerpt in spam])
    probes = [spam[0]._replace(link_domains=domain) for domain in ("bad.example", "new.example")]
    known, unknown = score_content(model, extract_features(probes, model.tokenizer))["margin"]
    assert known > unknown


def test_novel_markup_discounts_margin(trained_filter):
    plain = make_sample(700, spam=True)
    header, _, body = plain.partition(b"\n\n")
    page = header.replace(b"text/plain", b"text/html") + b"\n\n<table><tr><td><a href='https://example.org/p'>" + body
    assert trained_filter.explain(plain).parts.get("unfamiliar", 0) > -1
    assert trained_filter.explain(page).parts["unfamiliar"] < -1


def measure_novelty(model, excerpts, count_term=0.0):
    count_terms = np.full(len(excerpts), count_term, np.float32)
    features = extract_features(excerpts, model.tokenizer)
    return compute_novelty(model.metadata, features, model.weights[features.indices], count_terms).overall


def test_short_text_is_novel_unless_clearly_spam(demo_excerpts):
    model, short = fit_model(*demo_excerpts), [demo_excerpts[1][0]._replace(subject="Hi", text="Now")]
    assert measure_novelty(model, short) > 0.8 > 0.1 > measure_novelty(model, short, 0.5)


def test_other_script_is_novel_for_large_training_set(demo_excerpts):
    ham, spam = ([excerpt for excerpt in group if excerpt.text.isascii()] for group in demo_excerpts)
    chinese = [excerpt for excerpt in demo_excerpts[0] if not excerpt.text.isascii()]
    model = fit_model(ham, spam)
    small = measure_novelty(model, chinese)
    model.metadata = model.metadata._replace(ham_count=1000, spam_count=1000)
    assert measure_novelty(model, chinese).min() > 0.5 > np.median(small)


def test_content_alone_does_not_junk_mail_with_novel_header(demo_excerpts):
    model = fit_model(*demo_excerpts)
    model.metadata = model.metadata._replace(ham_count=1000, spam_count=1000)
    spam = demo_excerpts[1][0]._replace(signals="")
    probes = [spam, spam._replace(header=spam.header + b"X-Trace: " + b64encode(Random(1).randbytes(600)))]
    familiar, novel = classify_features(model, extract_features(probes, model.tokenizer), "default", 5.0)
    assert (familiar.verdict, novel.verdict == "spam") == ("spam", False)


_PIECES = st.sampled_from(
    [
        *'.@/\\:<>"(%\t\n-_?[ 。а\u202e',
        "http://",
        "xn--",
        "xn--a-rc4g",
        "%00",
        "urldefense.com/",
        "northwind",
        "example",
    ]
)
_FIELD = st.lists(_PIECES | st.text(max_size=2).map(lambda text: text.replace("\0", "")), max_size=14).map("".join)


@given(sender=_FIELD, host=_FIELD, link_text=_FIELD, name=_FIELD)
@settings(max_examples=150)
def test_arbitrary_evidence_round_trips_through_excerpt(sender, host, link_text, name):
    links, attachments = (Anchor(f"http://{host}", link_text),), (AttachedFile("a/b", name),)
    parsed = ParsedMessage(sender=sender, reply_to=name, links=links, attachments=attachments)
    evidence = collect_evidence(parsed, AuthenticationStatus(), (LOCAL_DOMAIN,), ())
    stored = Excerpt.from_parsed(parsed, evidence.links.domains, detect_signals(evidence))
    assert unpack_excerpt(pack_excerpt(stored)) == stored


def test_signal_names_are_distinct():
    assert len(SIGNALS_BY_NAME) == len(SIGNALS)
    assert FORGERY_SIGNALS <= PHISHING_SIGNALS


def test_docs_list_all_signals_with_points_and_description():
    page = (Path(__file__).parents[2] / "docs" / "signals.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (\S+) \| (yes)? ?\| (.+) \|$", page, re.M)
    assert rows == [
        (signal.name, f"{signal.points:+g}", "yes" * signal.is_phishing, signal.description) for signal in SIGNALS
    ]
