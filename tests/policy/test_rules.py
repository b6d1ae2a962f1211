"""The conditions, effects and precedence of [[rules]], through `Filter`."""

import io
import subprocess
import sys
import zipfile
from email.message import EmailMessage

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter import Filter
from mailfilter.classifier.verdict import Verdict
from mailfilter.config.loading import load_settings
from mailfilter.config.rules import format_assignments
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers.tagging import MAX_SYMBOLS_LENGTH, Tag
from mailfilter.policy.decision import make_decision
from mailfilter.policy.rule_text import TextIndex
from mailfilter.server.copies import plan_copies_per_destination
from tests.support.daemon import GTUBE
from tests.support.mail import make_message, make_sample

LI, WU = "li@example.net", "wu@example.net"
HAM, UNSURE, SPAM = Verdict(-3.0, "ham", "model"), Verdict(3.0, "unsure", "model"), Verdict(8.0, "spam", "model")
RECEIVED = "Received: from out.example (out.example [203.0.113.9]) by mx.test (Postfix) with ESMTP id 4AB\n"
LONG_TEXT = " ".join(f"word{number}" for number in range(700))
DKIM_PASS = f"Authentication-Results: mx.test; dkim=pass header.d=example.org\n{RECEIVED}"


def write_rules(home, *rules, **settings):
    """Write config.toml. A rule without a name is called r1, r2 and so on."""
    lines = format_assignments(settings)
    for number, rule in enumerate(rules, 1):
        lines += ["[[rules]]", *format_assignments({"name": f"r{number}"} | rule)]
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text("\n".join(lines))


def make_envelope(*recipients, sender="a@example.org", **fields):
    return Envelope(sender.encode(), tuple(address.encode() for address in recipients or [LI]), **fields)


def make_attachment_message(name, content=b"x", archive_name=""):
    if archive_name:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(name, content)
        name, content = archive_name, buffer.getvalue()
    message = EmailMessage()
    message["From"] = "a@example.org"
    message.set_content("see the file")
    message.add_attachment(content, "application", "octet-stream", filename=name)
    return message.as_bytes()


def make_html_message(html):
    return make_message(html).replace(b"text/plain", b"text/html")


@pytest.fixture
def is_matched(home):
    def is_matched(conditions, raw, envelope=None):
        write_rules(home, conditions | {"points": 1})
        decision = Filter().decide(raw, envelope or make_envelope())
        assert decision.reason != "error"
        return decision.rules == ("r1",)

    return is_matched


@pytest.fixture
def decide(home):
    """Return a function that applies rules without content conditions to a given verdict of the scorer."""

    def decide(verdict, *rules, envelope=None, top=RECEIVED, **settings):
        write_rules(home, *rules, authserv_id="mx.test", redirect_to="junk@example.net", **settings)
        return make_decision(verdict, make_message(headers=top), envelope or make_envelope(), load_settings())

    return decide


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("Gift Card", "your GIFT  card, today", True),
        ("gift card", "gift cart", False),
        ("gift, card", "gift", False),
        ("gift card", "ｇｉｆｔ　ｃａｒｄ", True),
        ("ｇｉｆｔ", "gift", True),
        ("gift card", "g\u200bift c\u0430rd", True),
        ("gift card", "𝐠𝐢𝐟𝐭 🎁 card", True),
        ("don't pay", "don’t pay", True),
        ("don’t pay", "don't pay", True),
        ("a.c", "abc", False),
        ("c++ (new)", "learn C++ (new)", True),
        ("代开发票", "代開發票", True),
        ("代開發票", "可代开发票", True),
        ("代开发票", "代*开 发.票", True),
        ("发票", "明天出发。票已买好", False),
        ("【广告】", "【廣告】新品", True),
        ("[广告]", "关于广告预算", False),
        ("※重要", "很重要", False),
        ("VIP 客户", "vip客户", True),
        (" ad ", "AD: shoes", True),
        (" ad ", "read this", False),
        ("請求書", "ご請求書をお送りします", True),
        ("Счёт", "ваш СЧЁТ готов", True),
        ("💰", "free 💰", True),
        ("💰", "free 🎁 money", False),
        ("€100", "pay €100", True),
        ("€100", "pay 100 €", False),
        (r"/^INVOICE \d{4}$/", "Ｉnvoice ２０２７", True),
        (r"/^invoice \d{4}$/i", "invoice 2027", True),
        (r"/^invoice \d{4}$/", "re: invoice 2027", False),
        (r"/no\S+/", "no way", False),
        ("/發票.{0,3}(優惠|折扣)/", "发*票很优惠", True),
        ("/（急）/", "急", False),
        ("/（急）/", "(急)", True),
        (r"/€\d+/", "pay €25", True),
        (r"/[$€]\d+/", "pay $25", True),
        (r"/(€|EUR) ?\d+/", "pay EUR 25", True),
        ("/发票|sex/", "你好 this is extra", False),
        (r"/发票|\d{8}/", "会议 2027.01.09", False),
        ("/发票|sex/", "发*票 this is extra", True),
        ("/(a+)+$/", "a" * 900 + "b", False),
    ],
)
@pytest.mark.parametrize("key", ["subject", "body"])
def test_text_is_folded(is_matched, key, pattern, text, expected):
    assert is_matched({key: pattern}, make_message(**{key: text})) == expected


@pytest.mark.parametrize(
    ("conditions", "raw", "expected"),
    [
        ({"subject": "工资"}, make_message(subject="=?gbk?b?uaTXyg==?="), True),
        ({"subject": "工资"}, make_message("工资"), False),
        ({"body": "工资"}, make_message(subject="工资"), False),
        ({"subject": "二"}, make_message("三", "一 . . 二"), True),
        ({"body": "二"}, make_message("三", "一 . . 二"), False),
        ({"subject": ["other", "note"], "body": "see"}, make_message(), True),
        ({"subject": "note", "body": "other"}, make_message(), False),
        ({"body": "gift card"}, make_html_message("<p>gi<b>ft</b>&nbsp;card</p>"), True),
        ({"body": "gift card"}, make_message(f"card gift {LONG_TEXT} gift\ncard {LONG_TEXT}"), True),
        ({"body": "gift card"}, make_message(f"{LONG_TEXT * 20} gift card"), True),
        ({"body": "gift card"}, make_attachment_message("a.html", f"card gift {LONG_TEXT} gift card a".encode()), True),
        ({"from_name": "张伟明"}, "From: 張 偉明 via Drive <x@example.org>\n\n".encode(), True),
        ({"from_name": "boss"}, b"From: Ann <boss@example.org>\n\n", False),
        ({"header": "X-Mailer: bulk"}, make_message(headers="x-mailer: one\nX-MAILER: Super\n Bulk 2\n"), True),
        ({"header": "X-Mailer: bulk"}, make_message(headers="X-Other: bulk\n"), False),
        ({"header": "X-A+B：/^工资$/"}, make_message(headers="X-A+B: =?gbk?b?uaTXyg==?=\n"), True),
        ({"header": "List-Id:"}, make_message(headers="List-Id:\n"), True),
        ({"header": "List-Id:"}, make_message(headers="List-Id: x\n" + "X-Padding: x\n" * 4000), True),
        ({"header": "List-Id:"}, make_message(), False),
        ({"attachment": "*.html"}, make_attachment_message("Pay Slip.HTML"), True),
        ({"attachment": "*.html"}, make_attachment_message("slip.html. "), True),
        ({"attachment": "*.html"}, make_attachment_message("slip.html.pdf"), False),
        ({"attachment": "*.html"}, make_html_message("<p>hello</p>"), False),
        ({"attachment": "slip.ht?"}, make_attachment_message("a/slip.htm", archive_name="b.zip"), True),
        ({"attachment": "＊。html"}, make_attachment_message("slip.html"), True),
        ({"attachment": "*.zip"}, make_attachment_message("slip.htm", archive_name="b.zip"), True),
        ({"attachment": "发票*.[x-z]ls"}, make_attachment_message("發票1.xls"), True),
        ({"attachment": "*.[!x]ls"}, make_attachment_message("a.xls"), False),
        ({"link": "drop.example"}, make_message("https://www.Drop.example:8443/x"), True),
        ({"link": "drop.example"}, make_message("https://drop.example.com/drop.example"), False),
        ({"link": "a.drop.example"}, make_message("https://b.drop.example/"), False),
        ({"link": "*.drop.example"}, make_message("https://b.drop.example/"), True),
        ({"link": "例子。中国"}, make_message("http://xn--fsqu00a.xn--fiqs8s/"), True),
        ({"link": "drop.example"}, make_message("https://www.google.com/url?q=https://drop.example/"), True),
        ({"link": "x@drop.example"}, make_html_message("<a href='mailto:x@drop.example?subject=a'>reply</a>"), True),
        ({"sender": "ａ＠example。org"}, make_message(), True),
        ({"sender": "*.example.org"}, make_message(), False),
        ({"recipient": f"{WU}，{LI}"}, make_message(), True),
        ({"recipient": WU}, make_message(), False),
        ({"client": ["2001:db8::/32", "203.0.113.0/24"]}, make_message(headers=RECEIVED), True),
        ({"client": "203.0.113.8"}, make_message(headers=RECEIVED), False),
        ({"client": "0.0.0.0/0"}, make_message(), False),
        ({"signal": "PROGRAM"}, make_attachment_message("a.exe"), True),
        ({"signal": "program"}, make_message(), False),
        ({"direction": "outgoing"}, make_message(headers=RECEIVED), False),
        ({"direction": "outgoing"}, make_message(headers=RECEIVED.replace("ESMTP", "ESMTPSA")), True),
        ({"subject": "note"}, make_message(headers=RECEIVED.replace("ESMTP", "ESMTPSA")), False),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_conditions(is_matched, conditions, raw, expected):
    assert is_matched(conditions, raw) == expected


@given(
    st.lists(st.text("ab.*[\\发票", min_size=1, max_size=3), min_size=1, max_size=8), st.text("abAB.*[\\", max_size=9)
)
def test_index_finds_the_same_substrings_as_separate_searches(patterns, text):
    index = TextIndex()
    for number, pattern in enumerate(patterns):
        index.add(pattern, 1 << number)
    index.compile()
    assert index.match(text) == sum(1 << number for number, pattern in enumerate(patterns) if pattern in text.lower())


@pytest.mark.parametrize(
    ("verdict", "effects", "settings", "expected"),
    [
        (UNSURE, [{"points": 1}], {}, "tag unsure 4 model"),
        (HAM, [{"points": 10}, {"points": -2}], {}, "tag spam 5 rule"),
        (SPAM, [{"points": -9}], {}, "tag ham -1 rule"),
        (Verdict(0.0, "unsure", "untrained"), [{"points": 6}], {}, "tag spam 6 rule"),
        (Verdict(3.0, "ham", "bayes"), [{"threshold": 4}], {}, "tag ham 3 bayes"),
        (HAM, [{"verdict": "spam"}, {"verdict": "ham"}], {"spam_action": "reject"}, "reject spam 100 rule"),
        (SPAM, [{"points": 500}, {"verdict": "ham"}], {}, "tag ham -100 rule"),
        (SPAM, [{"verdict": "unsure"}], {"spam_action": "quarantine"}, "tag unsure 0 rule"),
        (UNSURE, [{"threshold": 2}, {"threshold": 9}], {}, "tag spam 3 rule"),
        (SPAM, [{"threshold": 9}], {"spam_action": "quarantine"}, "tag unsure 8 rule"),
        (Verdict(6.0, "spam", "preference"), [{"threshold": 9}], {}, "tag spam 10 preference"),
        (UNSURE, [{"threshold": 2, "action": "quarantine"}], {}, "quarantine spam 3 rule"),
        (SPAM, [{"action": "tag"}, {"action": "redirect"}], {"spam_action": "quarantine"}, "tag spam 8 model"),
        (SPAM, [{"action": "reject"}], {}, "tag spam 8 model"),
        (HAM, [{"action": "quarantine"}], {}, "tag ham -3 model"),
        (Verdict(-1.0, "ham", "corrected"), [{"verdict": "spam"}], {}, "tag spam 100 rule"),
        (Verdict(-1.0, "ham", "released"), [{"verdict": "spam", "action": "reject"}], {}, "tag ham -1 released"),
        (Verdict(1000.0, "spam", "gtube"), [{"verdict": "ham"}, {"action": "reject"}], {}, "reject spam 1000 gtube"),
        (SPAM, [{"verdict": "spam"}], {"allow_recipients": LI}, "tag ham -100 allowed"),
        (SPAM, [{"verdict": "ham"}], {"block_senders": "example.org"}, "tag ham -100 rule"),
        (HAM, [{"action": "quarantine"}], {"block_senders": "example.org"}, "quarantine spam 100 blocked"),
        (HAM, [{"verdict": "spam", "action": "reject"}], {"shadow": True}, "tag spam 100 rule"),
    ],
)
def test_effects(decide, verdict, effects, settings, expected):
    decision = decide(verdict, *[{"recipient": LI} | effect for effect in effects], **settings)
    assert f"{decision.action} {decision.verdict} {decision.score:g} {decision.reason}" == expected


@pytest.mark.parametrize(
    "effect", [{"verdict": "ham"}, {"verdict": "unsure"}, {"points": -9}, {"threshold": 9}, {"action": "tag"}], ids=str
)
def test_favoring_a_sender_needs_authentication(decide, effect):
    rule = {"sender": "example.org"} | effect
    forged = decide(SPAM, rule, spam_action="quarantine")
    assert (forged.action, forged.rules) == ("quarantine", ())
    assert forged.warning.startswith("the rule r1 was not applied: the sender is not in allow_networks")
    for authenticated in (
        decide(SPAM, rule, spam_action="quarantine", top=DKIM_PASS),
        decide(SPAM, rule, spam_action="quarantine", allow_networks="203.0.113.9"),
        decide(SPAM, rule | {"client": "203.0.113.9"}, spam_action="quarantine"),
    ):
        assert (authenticated.action, authenticated.rules, authenticated.warning) == ("tag", ("r1",), "")


def test_unauthenticated_sender_gets_only_the_strict_effects(decide):
    sender = {"sender": "example.org"}
    assert decide(UNSURE, sender | {"points": 2, "threshold": 9}).verdict == "spam"
    assert decide(UNSURE, sender | {"threshold": 4}, {"recipient": LI, "threshold": 2}).verdict == "spam"
    assert decide(HAM, sender | {"verdict": "spam", "action": "tag"}, spam_action="reject").action == "tag"


@pytest.mark.parametrize("condition", [{"from_name": "Ann"}, {"header": "From: example.org"}], ids=str)
def test_favoring_a_from_field_needs_authentication(home, condition):
    write_rules(home, condition | {"verdict": "ham"}, authserv_id="mx.test")
    raws = [f"{top}From: Ann <a@example.org>\n\n".encode() for top in (RECEIVED, DKIM_PASS)]
    assert [Filter().decide(raw).verdict for raw in raws] == ["unsure", "ham"]


def test_recipients_get_separate_copies(decide):
    both = make_envelope(LI, WU)
    decision = decide(HAM, {"recipient": LI, "verdict": "spam", "action": "quarantine"}, envelope=both)
    assert (decision.action, decision.verdict, decision.rules) == ("tag", "ham", ())
    copies = plan_copies_per_destination(decision.each)
    assert [(copy.decision.action, copy.decision.rules, copy.indices) for copy in copies] == [
        ("quarantine", ("r1",), [0]),
        ("tag", (), [1]),
    ]
    assert decide(SPAM, {"recipient": LI, "verdict": "ham"}, envelope=both).verdict == "spam"


@pytest.mark.parametrize("recipients", [(LI, WU), (WU, LI)])
def test_recipient_action_does_not_divert_shared_copy(decide, recipients):
    rules = {"recipient": LI, "action": "reject"}, {"direction": "incoming", "points": 20}
    decision = decide(SPAM, *rules, envelope=make_envelope(*recipients))
    assert (decision.action, plan_copies_per_destination(decision.each)) == ("tag", [])


def test_shared_copy_is_not_spam_if_no_recipients_copy_is(decide):
    decision = decide(SPAM, {"recipient": LI, "threshold": 9}, envelope=make_envelope(LI, WU), allow_recipients=WU)
    assert (decision.verdict, plan_copies_per_destination(decision.each)) == ("unsure", [])


def test_outgoing_rule_diverts_only_what_it_makes_spam(decide):
    envelope = make_envelope("x@far.example", authenticated=True)
    outgoing = {"direction": "outgoing"}
    assert decide(HAM, outgoing | {"verdict": "spam", "action": "reject"}, envelope=envelope).action == "reject"
    decision = decide(SPAM, outgoing | {"outbound_limit": 0}, envelope=envelope, spam_action="reject")
    assert (decision.action, decision.tag.write_mode, decision.outbound_limit) == ("tag", "none", 0)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"recipient": LI, "verdict": "ham"}, "tag ham"),
        ({"client": "203.0.113.9", "verdict": "ham"}, "tag ham"),
        ({"sender": "scanner@example.net", "verdict": "ham"}, "tag ham"),
        ({"recipient": LI, "threshold": 9}, "tag unsure"),
        ({"recipient": LI, "action": "tag"}, "tag spam"),
        ({"recipient": WU, "verdict": "ham"}, "quarantine spam"),
        ({"sender": "example.org", "verdict": "ham"}, "quarantine spam"),
        ({"sender": "example.net", "verdict": "spam", "action": "reject"}, "quarantine spam"),
    ],
    ids=str,
)
def test_incoming_rule_exempts_local_copy_of_logged_in_spam(decide, rule, expected):
    envelope = make_envelope(LI, "x@far.example", authenticated=True, login="scanner")
    settings = {"local_domains": "example.net", "spam_action": "quarantine"}
    decision = decide(SPAM, rule, {"sender": "scanner@example.net", "outbound_limit": 9}, envelope=envelope, **settings)
    local, external = decision.each
    assert f"{local.action} {local.verdict}" == expected
    assert (external.verdict, external.tag.write_mode, decision.outbound_limit) == ("spam", "none", 9)


@pytest.mark.parametrize(
    ("login", "sender", "local_domains", "expected"),
    [
        ("news@example.org", "bounces@example.org", [], 9000),
        ("news", "bounces@example.org", ["example.org"], 9000),
        ("news", "news@example.org", [], 9000),
        ("ann@example.org", "news@example.org", [], None),
        ("ann", "news@example.org", [], None),
    ],
)
def test_outbound_limit_follows_the_login(decide, login, sender, local_domains, expected):
    envelope = make_envelope("x@far.example", sender=sender, authenticated=True, login=login)
    settings = {"local_domains": local_domains, "allow_networks": "203.0.113.0/24"}
    decision = decide(HAM, {"sender": "news@example.org", "outbound_limit": 9000}, envelope=envelope, **settings)
    assert decision.outbound_limit == expected


def test_lenient_threshold_keeps_a_users_blocked_sender(trained_filter, home):
    trained_filter.learn(make_sample(900, spam=False), spam=True, person=LI)
    write_rules(home, {"recipient": "example.net", "threshold": 900})
    decision = Filter().decide(make_sample(901, spam=True), make_envelope(LI, WU))
    assert [(own.verdict, own.reason) for own in decision.each] == [("spam", "preference"), ("unsure", "rule")]


def test_gtube_ignores_a_verdict(home):
    write_rules(home, {"subject": "note", "verdict": "ham"})
    assert Filter().decide(make_message(GTUBE)).reason == "gtube"


def test_rules_are_not_training_features(home):
    example = Filter().build_example(make_message(), spam=True)
    write_rules(home, {"subject": "note", "points": 9})
    assert Filter().build_example(Filter().process(make_message()).message, spam=True).excerpt == example.excerpt


def test_deciding_rule_survives_truncation_of_symbols(decide):
    rules = [{"name": f"{'x' * 60}{number}", "recipient": LI, "points": 1} for number in range(20)]
    tag = decide(HAM, *rules, {"name": "禁止-a", "recipient": LI, "verdict": "spam"}).tag
    status = dict(tag.build_fields())[b"X-Spam-Status"].decode("ascii")
    assert f"tests=MAILFILTER_SPAM,MAILFILTER_RULE,%E7%A6%81%E6%AD%A2_A,{'X' * 60}0," in status and len(status) < 980
    tag = Tag(1, 5, "unsure", "model", signals=("signal",) * MAX_SYMBOLS_LENGTH, rules=("last",))
    assert b",LAST," in dict(tag.build_fields())[b"X-Spam-Status"]


def test_re2_is_imported_only_for_text_conditions(home):
    write_rules(home, {"sender": "example.org", "link": "drop.example", "points": 1})
    program = "import sys, mailfilter; mailfilter.Filter().decide(b'Subject: a'); print('re2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"
