"""Reputation from the popularity index and the site's history, brands, and Chinese invoice offers."""

import numpy as np
import pytest

from mailfilter import Filter, MailfilterError
from mailfilter.app.status import get_status
from mailfilter.classifier.features import MAX_BATCH_SIZE, extract_features
from mailfilter.classifier.history import SLOT_COUNT, SLOT_SIZE, HistoryKeys, SenderHistory, compute_history_keys
from mailfilter.config.loading import load_settings
from mailfilter.extraction import add_missing_reputation, extract_excerpts
from mailfilter.message.excerpt import Excerpt
from mailfilter.store import popular_domains
from mailfilter.text.tokenizer import TokenizerConfig, get_tokenizer
from tests.classifier.phishing_pairs import LOCAL_DOMAIN, SETTINGS, make_mail

SENDER_SIGNALS = {"sender_established", "sender_unknown", "sender_new_tld", "sender_tenant", "sender_free_mail"}


def make_filter(**flags):
    return Filter(settings=load_settings(flags=SETTINGS | flags))


def get_signals(raw, engine=None):
    return {signal.name for signal in (engine or make_filter()).explain(raw).signals}


@pytest.mark.parametrize(
    ("sender", "dmarc", "expected"),
    [
        ("a@mail.python.org", "pass", {"sender_established"}),
        ("a@notice.aliyun.com", "pass", {"sender_established"}),
        ("a@python.org", None, set()),
        ("a@supplier.example", "pass", {"sender_unknown"}),
        ("a@qzv-throwaway-41.shop", "pass", {"sender_unknown", "sender_new_tld"}),
        ("a@anyone.onmicrosoft.com", "pass", {"sender_tenant"}),
        ("a@anyone-41.firebaseapp.com", "pass", {"sender_tenant"}),
        ("a@anyone.azurecomm.net", "pass", {"sender_tenant"}),
        ("a@user.fastmail.com", "pass", {"sender_unknown"}),
        ("a@anyone.zendesk.com", "pass", {"sender_unknown"}),
        *[
            (f"a@{domain}", "pass", {"sender_free_mail"})
            for domain in "gmail.com yahoo.com.tw outlook.jp 188.com pm.me vip.163.com daum.net".split()
        ],
    ],
)
def test_sender_reputation(sender, dmarc, expected):
    assert get_signals(make_mail(sender, dmarc=dmarc)) & SENDER_SIGNALS == expected


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        (["docs.python.org"], {"links_popular"}),
        (["b.example"], {"links_unknown"}),
        (["b.example", "python.org"], set()),
        (["b.example", "storage.googleapis.com"], {"links_unknown"}),
        (["qzv-throwaway-41.shop"], {"links_unknown", "link_new_tld"}),
    ],
)
def test_link_reputation(hosts, expected):
    raw = make_mail("a@a.example", links=[(f"https://{host}/", "Open") for host in hosts])
    assert get_signals(raw) & {"links_popular", "links_unknown", "link_new_tld"} == expected


def test_authentication_earns_credit_only_with_reputation(trained_filter):
    def compute_credit(sender):
        return engine.check(make_mail(sender)).score - engine.check(make_mail(sender, dmarc="pass")).score

    engine = make_filter()
    assert compute_credit("a@throwaway.example") < 1
    assert compute_credit("a@python.org") > 5


def make_signed_mail(from_field, domain):
    """Insert `from_field` verbatim, because EmailMessage would normalize it."""
    return make_mail(f"a@{domain}", dmarc="pass").replace(f"From: a@{domain}".encode(), f"From: {from_field}".encode())


@pytest.mark.parametrize(
    ("from_field", "domain"),
    [
        (f"a@gmail.com (<x@{LOCAL_DOMAIN}>)", "gmail.com"),
        ("a@evil.example (<x@paypal.com>)", "evil.example"),
        ("a@aliyun.com (<x@notice.aliyun.com>)", "aliyun.com"),
        ("a@pal.com (<x@paypal.com>)", "pal.com"),
        ('"<x@paypal.com>" a@evil.example', "evil.example"),
        ("<a@evil.example> =?utf-8?q?=3Cx=40paypal.com=3E?=", "evil.example"),
    ],
)
def test_from_field_with_other_host_loses_pass(from_field, domain):
    signals = get_signals(make_signed_mail(from_field, domain))
    assert signals.isdisjoint({"auth_passed", "own_domain", "sender_established"})


@pytest.mark.parametrize(
    ("from_field", "domain"),
    [
        ("a@python.org (Ann Lee)", "python.org"),
        ("(Ann Lee) a@python.org", "python.org"),
        ('"Lee, Ann <x@b.example>" <a@Mail.Python.ORG> (Sales)', "python.org"),
        ("=?utf-8?b?546L5LqU?= <a@python.org>", "python.org"),
        (f"{'Ann ' * 150}<a@python.org>", "python.org"),
        ("Team: a@python.org;", "python.org"),
        ("a@xn--bcher-kva.example", "xn--bcher-kva.example"),
        ("Ann <a@bücher.example>", "xn--bcher-kva.example"),
        ("Ann <a@台灣.example>", "xn--kpry57d.example"),
    ],
)
def test_from_field_with_authenticated_host_keeps_pass(from_field, domain):
    assert "auth_passed" in get_signals(make_signed_mail(from_field, domain))


def learn_from(engine, sender, *, spam, dmarc="pass"):
    raws = [make_mail(sender, text=f"Order {number} {spam}", dmarc=dmarc) for number in range(2)]
    for raw in raws:
        engine.learn(raw, spam=spam)
    return raws


def test_history_establishes_domain_until_forgotten(trained_filter):
    engine, raw = make_filter(), make_mail("b@supplier.example", dmarc="pass")
    learned = learn_from(engine, "a@mail.supplier.example", spam=False)
    assert {"sender_established", "links_established"} <= get_signals(raw, engine)
    assert "sender_established" in engine.decide(raw).tag.signals
    assert "sender_established" not in get_signals(make_mail("b@supplier.example"), engine)
    engine.forget(learned[0])
    assert get_signals(raw, engine) & SENDER_SIGNALS == {"sender_unknown"}


@pytest.mark.parametrize(
    ("learned_sender", "dmarc", "sender"),
    [
        ("a@supplier.example", None, "a@supplier.example"),
        ("a@gmail.com", "pass", "b@gmail.com"),
        ("a@one.fastmail.com", "pass", "a@two.fastmail.com"),
        ("a@one.onmicrosoft.com", "pass", "a@two.onmicrosoft.com"),
    ],
)
def test_history_is_not_inherited(learned_sender, dmarc, sender):
    engine = make_filter()
    learn_from(engine, learned_sender, spam=False, dmarc=dmarc)
    assert "sender_established" not in get_signals(make_mail(sender, dmarc="pass"), engine)


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        (["www.qzv-supplier-41.shop"], set()),
        (["qzv-supplier-41.shop", "python.org"], set()),
        (["qzv-supplier-41.shop", "bit.ly"], {"links_unknown", "link_new_tld"}),
        (["qzv-supplier-41.shop", "qzv-throwaway-41.shop"], {"links_unknown", "link_new_tld"}),
    ],
)
def test_history_establishes_link_domain(hosts, expected):
    engine, raw = make_filter(), make_mail("a@a.example", links=[(f"https://{host}/", "Open") for host in hosts])
    assert "link_new_tld" in get_signals(raw, engine)
    learn_from(engine, "a@qzv-supplier-41.shop", spam=False)
    assert get_signals(raw, engine) & {"links_unknown", "link_new_tld"} == expected


def test_example_does_not_establish_its_own_domain():
    history, keys = SenderHistory(np.zeros((SLOT_COUNT, SLOT_SIZE), np.uint32)), HistoryKeys(1 << 63, (1 << 63,))
    history.update_count(keys.sender, False, 2)
    signals = "auth_passed sender_unknown links_unknown"
    assert history.revise_signals(signals, keys) == "auth_passed sender_established"
    assert history.revise_signals(signals, keys, counted_label=False) == signals


def test_history_keys_are_exact_across_batches():
    signed = Excerpt(sender="a@supplier.example", signals="auth_passed")
    features = extract_features([Excerpt()] * MAX_BATCH_SIZE + [signed], get_tokenizer(TokenizerConfig()))
    assert features.history_keys[-1] == compute_history_keys(signed) != HistoryKeys()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("请访问www.python.org查看详情", ["python.org"]),
        ("http://www.python.org★欢迎/光临", ["python.org"]),
        ("See http://python.org(the site) or http://b.example,too", ["b.example", "python.org"]),
        ("http://python.org中.b.example/", ["b.example"]),
        ("http://python.org(中@b.example/", ["b.example"]),
        ("http://www.abc中文.com/", ["abc中文.com"]),
    ],
)
def test_text_after_host_name_is_not_part_of_it(text, expected):
    assert (
        extract_excerpts([(make_mail("a@a.example", text=text), None)], load_settings())[0].link_domains.split()
        == expected
    )


@pytest.mark.parametrize(
    ("sender", "options", "is_report"),
    [
        ("MAILER-DAEMON@mx.b.example", {}, True),
        ("Postmaster <postmaster@b.example>", {"text": "550 5.1.1 See https://www.python.org/help"}, True),
        ("daemon@b.example", {}, False),
        ("postmaster@b.example", {"subject": "Cheap pills, free delivery"}, False),
        ("postmaster@b.example", {"text": "See https://b.example/"}, False),
        ("postmaster@b.example", {"text": "See https://python.org/ and https://bit.ly/x"}, False),
        ("postmaster@b.example", {"links": [("https://python.org/", "Open")]}, False),
        ("postmaster@b.example", {"files": [("report.html", b"<p>Sign in</p>")]}, False),
        ("postmaster@b.example", {"dmarc": "fail"}, False),
    ],
)
def test_only_harmless_delivery_report_earns_credit(sender, options, is_report):
    assert ("delivery_report" in get_signals(make_mail(sender, **{"subject": "Returned mail"} | options))) == is_report


@pytest.mark.parametrize(
    ("options", "is_post"),
    [
        ({"List_Post": "<mailto:list@b.example>"}, True),
        ({"List_Post": "NO", "List_Id": "<news.b.example>"}, False),
        ({"List_Post": "<mailto:list@b.example>", "files": [("a.exe", b"MZ")]}, False),
    ],
)
def test_list_post_is_signaled_unless_it_is_phishing(options, is_post):
    assert ("discussion_list" in get_signals(make_mail("a@a.example", **options))) == is_post


def test_spam_history_revokes_popularity():
    engine = make_filter()
    learn_from(engine, "a@python.org", spam=True)
    signals = get_signals(make_mail("a@python.org", dmarc="pass"), engine)
    assert signals & {"sender_established", "links_established", "sender_spam_history"} == {"sender_spam_history"}


def test_colliding_history_keys_keep_separate_counts():
    history = SenderHistory(np.zeros((SLOT_COUNT, SLOT_SIZE), np.uint32))
    keys = [(1 << 63) + (number << 32) * (SLOT_COUNT - 32) for number in range(40)]
    for key in keys:
        history.update_count(key, False, 1)
    history.update_count(keys[0], False, -1)
    history.update_count(keys[1], True, 1)
    assert [history.get_counts(key) for key in (*keys[:3], keys[-1])] == [(0, 0), (1, 1), (1, 0), (0, 0)]


@pytest.mark.parametrize(
    ("sender", "displayed", "is_misleading"),
    [
        ("news@python.org", "www.python.org", False),
        ("news@python.org", "www.harbour.example", True),
        ("news@lumen.example", "www.lumen.example", True),
    ],
)
def test_unlisted_tracker_is_excused_for_established_sender(sender, displayed, is_misleading):
    raw = make_mail(sender, dmarc="pass", links=[("https://t.lettermill.example/c/1", displayed)])
    assert ("link_misleads" in get_signals(raw)) == is_misleading


@pytest.mark.parametrize(
    ("sender", "is_impersonation"),
    [
        ("Netflix <a@dental.example>", True),
        ("PayPal-Billing <a@paypal-billing.example>", True),
        ("PayPal <a@gmail.com>", True),
        ("Apple Support <a@b.example>", True),
        ("招商銀行信用卡中心 <a@b.example>", True),
        ("顺丰速运 <a@b.example>", True),
        ("DHL Express <student@mit.edu>", True),
        ("PayPal <service@paypal.co.uk>", False),
        ("Facebook <a@facebookmail.com>", False),
        ("招商银行 <a@message.cmbchina.com>", False),
        ("Microsoft Outlook <postmaster@outlook.com>", False),
        ("Microsoft Alumni Club <club@mit.edu>", False),
        ("'Netflix' via Film Club <club@b.example>", False),
        ("Apple Orchard Farm <a@b.example>", False),
        ("Edward Norton <a@b.example>", False),
        ("Chase Miller <a@b.example>", False),
        ("Pop-ups Weekly <a@b.example>", False),
        ("北京东方公司 <a@b.example>", False),
        ("王顺丰 <a@b.example>", False),
    ],
)
def test_brand_impersonation(sender, is_impersonation):
    assert ("brand_impersonation" in get_signals(make_mail(sender, dmarc="pass"))) == is_impersonation


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("本公司可代开各类发票，点数优惠，验证后付款。", "spam"),
        ("我司現有多餘發 票可向外代*開，保真。", "spam"),
        ("您的增值税电子发票已开具，价税合计 186 元，优惠 5 元，请点击下载。", "unsure"),
        ("发票已在税务局代开好，税点3%，请查收。", "unsure"),
        ("量大价格优惠，可开13%增值税发票。", "unsure"),
    ],
)
def test_fake_invoice_offer_is_spam_without_training(text, verdict):
    assert make_filter().check(make_mail("a@163.com", text=text, dmarc="pass")).verdict == verdict


def test_stored_excerpt_gains_reputation():
    stored = Excerpt(sender="a@python.org", link_domains="python.org", signals="auth_passed links_confirmed")
    added = set(add_missing_reputation(stored).signals.split()) - set(stored.signals.split())
    assert added == {"sender_established", "links_established", "links_popular"}


def test_packaged_index_is_within_size_limit():
    assert len(popular_domains.load_packaged_index()) > 1_000_000
    assert popular_domains.PACKAGED_INDEX_PATH.stat().st_size <= 16_000_000


@pytest.mark.parametrize(
    "content",
    [
        b"supplier.example\n",
        b"rank,domain\r\n1,other.example\r\n2,supplier.example",
        b'\xef\xbb\xbf# python.org\n\n "WWW.Supplier.example." \n',
        "supplier.example\r\n".encode("utf-16"),
    ],
)
def test_site_list_replaces_packaged_list(tmp_path, content):
    path = tmp_path / "domains.csv"
    path.write_bytes(content)
    engine = make_filter(popular_domains_file=str(path))
    engine.sync()
    raws = [make_mail(f"a@{domain}", dmarc="pass") for domain in ("supplier.example", "python.org")]
    assert ["sender_established" in get_signals(raw, engine) for raw in raws] == [True, False]
    path.write_text("python.org\n")
    engine.sync()
    assert ["sender_established" in get_signals(raw, engine) for raw in raws] == [False, True]


def test_damaged_site_index_falls_back_and_is_rebuilt(tmp_path, home):
    (path := tmp_path / "domains.txt").write_text("supplier.example\n")
    engine = make_filter(popular_domains_file=str(path))
    engine.sync()
    (home / popular_domains.FILE_NAME).write_bytes(b"damaged")
    assert "python.org" in popular_domains.load_index(engine.settings)
    engine.sync()
    assert "supplier.example" in popular_domains.load_index(engine.settings)


@pytest.mark.parametrize(("content", "error"), [(None, "cannot read"), ("rank,domain\n", "lists no domain")])
def test_unusable_site_list_is_reported_and_mail_is_scored(tmp_path, content, error):
    path = tmp_path / "domains.txt"
    if content:
        path.write_text(content)
    engine = make_filter(popular_domains_file=str(path))
    with pytest.raises(MailfilterError, match=error):
        engine.sync()
    assert engine.check(make_mail("a@python.org")).reason == "untrained"


@pytest.mark.parametrize(("is_missing", "error"), [(True, "cannot read"), (False, "lists no domain")])
def test_unusable_site_list_keeps_current_index(tmp_path, is_missing, error):
    (path := tmp_path / "domains.txt").write_text("supplier.example\n")
    engine = make_filter(popular_domains_file=str(path))
    engine.sync()
    path.write_text("")
    if is_missing:
        path.unlink()
    engine.sync()
    assert "supplier.example" in popular_domains.load_index(engine.settings)
    assert any(advice.is_fault and error in advice.text for advice in get_status(engine).advice)
