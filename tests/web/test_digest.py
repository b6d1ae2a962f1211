import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mailfilter import Filter
from mailfilter.app.digest import send_digests
from mailfilter.config.loading import load_settings
from mailfilter.web.digest import MAX_ROW_COUNT, render_digest
from tests.support.commands import MAILFILTER, run_mailfilter, wait_until
from tests.support.mail import SPAM_WORDS
from tests.support.next_hop import STALL
from tests.web.site import LI, WANG, add_to_quarantine, extract_link, get_body, parse_email


@pytest.fixture
def settings(hop, monkeypatch):
    for name, value in {"RELAY": hop.address, "LOCAL_DOMAINS": "example.org", "WEB_URL": "https://x.example"}.items():
        monkeypatch.setenv(f"MAILFILTER_{name}", value)
    return load_settings()


def send_due_digests():
    return [result.address for result in send_digests(Filter(), render_digest)]


def list_recipients(hop):
    return [message.recipients[0] for message in hop.messages]


def test_digest_lists_own_mail_once_per_local_address(settings, hop):
    other_addresses = "a@other.example", "a@notexample.org", "a%other.example@example.org", '"a@b"@example.org', "root"
    add_to_quarantine(settings, "for both", LI, WANG, *other_addresses, score=20)
    add_to_quarantine(settings, "代开发票", LI, score=6)
    assert re.search(rf"{LI} +2 +代开发票\n{WANG} +1", run_mailfilter("digest", "--dry-run").stdout.decode())
    assert not hop.sessions
    assert run_mailfilter("digest").stdout == b"Sent 2 digests, of 3 quarantined messages.\n"
    assert list_recipients(hop) == [LI, WANG] and len(hop.sessions) == 1
    for subtype in ("plain", "html"):
        text = get_body(hop.messages[0].raw, subtype)
        assert text.index("代开发票") < text.index("for both") and "wang" not in text
    subject = parse_email(hop.messages[1].raw)["Subject"]
    assert subject == "1 message was quarantined as spam / 1 封疑似垃圾邮件已被隔离"
    assert hop.messages[0].commands[0] == b"MAIL FROM:<>"
    assert b"Nothing new" in run_mailfilter("digest").stdout
    add_to_quarantine(settings, "a later one", LI)
    assert send_due_digests() == [LI] and "for both" not in get_body(hop.messages[2].raw)


def test_subdomains_get_digests_and_other_recipients_are_named(settings, hop):
    unreachable = ["a@[192.0.2.1]", "a@example.org.", "a@other.example", "a@x..example.org", "a@ｅxample.org"]
    add_to_quarantine(settings, "note", "bob@sales.example.org", *unreachable)
    warning = run_mailfilter("digest").stderr.decode()
    assert list_recipients(hop) == ["bob@sales.example.org"]
    for output in (warning, run_mailfilter("status").stdout.decode()):
        assert all(address in output for address in unreachable) and "bob@" not in output


def test_failed_digest_is_retried_by_next_run(settings, hop):
    add_to_quarantine(settings, "note", LI, WANG)
    hop.stop()
    assert b"cannot connect" in run_mailfilter("digest", status=75).stderr
    hop.start()
    for reply, status in (("451 4.3.0 Later", 75), ("550 5.1.1 Unknown", 1)):
        hop.script[f"RCPT TO:<{LI}"] = reply
        assert reply.encode() in run_mailfilter("digest", status=status).stderr
    hop.script.clear()
    assert send_due_digests() == [LI] and list_recipients(hop) == [WANG, LI]


def test_killed_run_neither_loses_nor_repeats_digests(settings, hop):
    add_to_quarantine(settings, "note", LI, WANG)
    hop.script[f"RCPT TO:<{WANG}"] = STALL
    with subprocess.Popen([MAILFILTER, "digest"]) as process:
        wait_until(lambda: any(WANG.encode() in line for session in hop.sessions for line in session))
        process.kill()
    hop.script.clear()
    assert send_due_digests() == [WANG] and list_recipients(hop) == [LI, WANG]


def test_concurrent_runs_send_each_digest_once(database_setting, settings, hop, monkeypatch):
    monkeypatch.setattr("mailfilter.app.digest._REPLICATION_DELAY_SECONDS", 0)
    users = [f"user{number:02}@example.org" for number in range(20)]
    add_to_quarantine(settings, "note", *users)
    with ThreadPoolExecutor() as pool:
        for future in [pool.submit(send_due_digests) for _ in range(3)]:
            future.result()
    assert sorted(list_recipients(hop)) == users


def test_only_unmodified_digest_is_exempt_from_filtering_and_training(trained_filter, settings, hop):
    add_to_quarantine(settings, " ".join(SPAM_WORDS[:15]))
    add_to_quarantine(settings, " ".join(SPAM_WORDS[15:]))
    send_due_digests()
    raw = b"Received: by mx.example.org\r\n" + hop.messages[0].raw
    forged = parse_email(raw)
    forged.get_body(["html"]).set_content(get_body(raw, "html").replace("x.example", "lure.example"), "html")
    assert [trained_filter.decide(message).verdict for message in (raw, forged.as_bytes())] == ["ham", "spam"]
    for message, expected_count in ((raw, 60), (forged.as_bytes(), 61)):
        trained_filter.submit(message, spam=True)
        trained_filter.learn(message, spam=True)
        assert trained_filter.model_state().spam == expected_count
    assert trained_filter.decide(raw).verdict == "ham"


def test_digest_escapes_mail_text_and_limits_rows(settings, hop):
    add_to_quarantine(
        settings,
        "=?utf-8?q?<b>pay</b>=0D=0ABcc:_x_at_http://lure.example/a?=",
        from_address="www.lure.example/@a",
        score=1,
    )
    for _ in range(MAX_ROW_COUNT + 1):
        add_to_quarantine(settings)
    send_due_digests()
    [(_, raw)] = hop.messages
    plain, html = get_body(raw), get_body(raw, "html")
    assert re.search(r"<b>pay</b>.+Bcc: x at http\[:]//lure\[.]example/a", plain) and "Your page has 2 more" in plain
    assert "<b>pay" not in html and "lure.example" not in plain + html
    assert re.findall('(?:href|src)="([^"]*)', html) == [extract_link(raw)]


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        ("203.0.113.9/pay", "203[.]0.113.9/pay"),
        ("lure。example", "lure[。]example"),
        ("钓鱼.中国", "钓鱼[.]中国"),
        (r"\\lure\pay", r"[\]\lure\pay"),
        ("已开具。金额 3.50 元, v1.2.3", "已开具。金额 3.50 元, v1.2.3"),
    ],
)
def test_digest_escapes_url_like_text(settings, hop, subject, expected):
    add_to_quarantine(settings, subject)
    send_due_digests()
    assert f"* {expected}" in get_body(hop.messages[0][1])


def test_digest_error_names_missing_setting():
    assert b"local_domains" in run_mailfilter("digest", "--web-url", "https://x.example", status=1).stderr
    assert b"web_url" in run_mailfilter("digest", "--local-domains", "example.org", status=1).stderr


def test_digest_and_evaluation_report_do_not_import_web_extra():
    code = "import sys, mailfilter.app.digest, mailfilter.web.digest, mailfilter.cli.evaluation_report\n"
    code += "print(*sys.modules)"
    assert not {b"starlette", b"uvicorn"} & set(subprocess.check_output([sys.executable, "-c", code]).split())
