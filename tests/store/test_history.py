"""The history, its searches and the report, on both databases."""

import time
from dataclasses import replace
from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter.app.history import build_query, get_history_position, iter_history, search_history
from mailfilter.app.report import OutcomeCounts, build_report
from mailfilter.config.loading import load_settings
from mailfilter.delivery.records import build_history_entry, summarize_header
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.message.envelope import Envelope
from mailfilter.store import history, paging
from mailfilter.store.history import History, HistoryEntry
from tests.store.hosts import Host
from tests.support.mail import make_sample

DAY_SECONDS = 86400


def make_entry(age=0.0, **fields):
    defaults = (
        b"bounce@mailer.example",
        [b"ann@example.org"],
        "news@shop.example",
        "",
        "hello",
        -3.0,
        "ham",
        "model",
        [],
    )
    return HistoryEntry(time.time() - age, *defaults, "tag")._replace(**fields)


def search_ids(settings, **criteria):
    return [entry.id for entry in iter_history(settings, build_query(**criteria))]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (b'From: "Li, Wei" <li@a.example>\r\nSubject: one\r\n two', ("li@a.example", "Li, Wei", "one two")),
        (b"From: =?gbk?B?1cXI/Q==?= <z@a.example>\nSubject: =?gbk?B?t6LGsQ==?=", ("z@a.example", "张三", "发票")),
        (b'From: "boss@ours.example" <x@a.example>', ("x@a.example", "boss@ours.example", "")),
        (b"From: x@a.example (Cron)", ("x@a.example", "Cron", "")),
        (b"To: x@a.example", ("", "", "")),
    ],
)
def test_summarize_header_ignores_body(header, expected):
    assert summarize_header(header + b"\n\nFrom: body@b.example\nSubject: body") == expected


def test_entry_round_trips_in_private_file_without_body(settings, home):
    raw = b"X-Spam-Flag: YES\nFrom: Li <li@a.example>\nSubject: offer\n\nthe secret body"
    settings, envelope = replace(settings, shadow=True), Envelope(b"\xff@a.example", [b"a@x.example", b"b@x.example"])
    entry = build_history_entry(
        raw, envelope, Filter(settings=settings).decide(raw, envelope), settings, reply="250 Ok"
    )
    History(settings).add([entry])
    [stored] = search_history(settings, build_query()).items
    assert stored == entry._replace(id=1, signals=list(entry.signals))
    assert (stored.from_address, stored.subject, stored.old_verdict) == ("li@a.example", "offer", "spam")
    for file in home.glob("history.*"):
        assert b"secret" not in file.read_bytes()
        assert file.stat().st_mode & 0o077 == 0


def test_search_matches_senders_recipients_and_subject(settings):
    History(settings).add(
        [
            make_entry(
                3 * DAY_SECONDS, from_address="Sales@Supplier.example", from_name="张三", subject="一月的發票 ＰＯ-77"
            ),
            make_entry(
                2, sender=b"", from_address="", recipients=[b"Bo@example.net", b"ann@example.org"], subject="100% off_"
            ),
            make_entry(
                1, from_address="x@mail.supplier.example", from_name="<a@supplier.example>", subject="发票 1000 offs"
            ),
        ]
    )
    for criteria, expected_ids in [
        ({"senders": ["@supplier.example"]}, [1]),
        ({"senders": ["supplier.example"]}, [1, 3]),
        ({"senders": ["@*.supplier.example"]}, [3]),
        ({"senders": ["supplier"]}, [1, 3]),
        ({"senders": ["张三"]}, [1]),
        ({"senders": ["<sales@supplier.EXAMPLE>", "<>"]}, [1, 2]),
        ({"senders": ["bounce@mailer.example"]}, [1, 3]),
        ({"senders": ["ales@supplier.example"]}, []),
        ({"senders": [" "], "recipients": ["bo@example.net"]}, [2]),
        ({"subject": "发票"}, [1, 3]),
        ({"subject": "發票 po-77"}, [1]),
        ({"subject": "100%"}, [2]),
        ({"subject": "off_"}, [2]),
        ({"subject": "' OR 1=1 -- \\ ! \0 \udcff"}, []),
        ({"subject": "票", "since": time.time() - DAY_SECONDS}, [3]),
    ]:
        assert search_ids(settings, **criteria) == expected_ids, criteria


def test_sender_search_accepts_typed_forms(settings):
    senders = [
        ("john.smith@corp.example", "John Smith"),
        ("li@a.example", "Li, Wei"),
        ("ali@a.example", ""),
        ("alerts@bank.example", "J.P. Morgan"),
        ("service@mail.taobao.com", "淘宝网"),
        ("a@nottaobao.com", "台灣銀行"),
        ("a@taobao.com.other.example", "来自Amazon.com"),
    ]
    History(settings).add([make_entry(from_address=address, from_name=name) for address, name in senders])
    for expected_ids, terms in [
        ([1], ["john.smith", "John.Smith@", "smith john", "john.smith@corp", "mailto:john.smith@corp.example"]),
        (
            [2],
            ["li@", "Any Name <li@a.example>", '"Li, Wei" <LI@a.example>', "Li, Wei li@a.example", "ｌｉ＠a。example"],
        ),
        ([4], ["J.P. Morgan", "j.p.", '"J.P. Morgan"', "@bank", "*@bank.example", "alerts@bank.example;"]),
        ([5], ["taobao.com", "mail.taobao.com", ".taobao.com", "*.taobao.com", " taobao.com. ", "淘寶", "淘宝"]),
        ([6], ["台湾银行"]),
        ([7], ["amazon.com"]),
        ([], ["@taobao.com", "i@a.example", "john.smyth", "j%n", "smith morgan"]),
    ]:
        for term in terms:
            assert search_ids(settings, senders=[term]) == expected_ids, term
    assert search_ids(settings, senders=[f"host{number}.example" for number in range(200)]) == []


def test_page_position_has_offset_bounded_count_and_previous_cursor(settings, monkeypatch):
    History(settings).add([make_entry(time=1e9 + number // 3) for number in range(11)])
    cursors = [""]
    for _ in range(2):
        cursors.append(search_history(settings, build_query(), cursors[-1], 4).next_cursor)
    positions = [get_history_position(settings, build_query(), cursor, 4) for cursor in cursors]
    assert positions == [(0, 11, True, ""), (4, 11, True, ""), (8, 11, True, cursors[1])]
    monkeypatch.setattr(paging, "MAX_COUNTED_ROW_COUNT", 5)
    assert get_history_position(settings, build_query(), cursors[1], 4) == (4, 9, False, "")


def test_search_by_exact_subject_finds_entry():
    settings = load_settings()

    @given(st.text(max_size=40))
    def check_subject(subject):
        History(settings).add([entry := make_entry(subject=subject)])
        assert search_ids(settings, subject=subject, since=entry.time)

    check_subject()


def test_pagination_omits_no_entries_with_equal_times(settings):
    History(settings).add([make_entry(time=1e9 + number // 3) for number in range(12)])
    ids, after = [], ""
    for _ in range(3):
        items, after = search_history(settings, build_query(), after, 4)
        ids += [entry.id for entry in items]
    assert (ids, after) == (list(range(12, 0, -1)), "")
    for cursor in ("x", "1_", "1_f", "1_" + "9" * 30):
        with pytest.raises(MailfilterError, match="no such page"):
            search_history(settings, build_query(), cursor)


def test_history_enforces_age_and_row_limits(settings, monkeypatch):
    monkeypatch.setattr(history, "MAX_ROW_COUNT", 3)
    History(replace(settings, history_days=0)).add([make_entry()])
    assert search_ids(settings) == []
    History(settings).add([make_entry(), make_entry(31 * DAY_SECONDS), make_entry(29 * DAY_SECONDS), make_entry()])
    assert search_ids(settings) == [2, 3, 4]
    History(settings).prune()
    assert search_ids(settings) == [3, 4]
    # The hourly counts are subject to history_days, but not to MAX_ROW_COUNT.
    assert build_report(settings, 0).total.delivered == 3


def test_report_counts_message_once_per_day_and_domain(settings):
    mixed_domain_recipients = [b"ann@example.org", b"al@example.org", b"bo@EXAMPLE.net"]
    History(settings).add(
        [
            make_entry(10 * DAY_SECONDS),
            make_entry(recipients=mixed_domain_recipients, old_verdict="spam", subject="theirs"),
            make_entry(verdict="spam", action="quarantine", old_verdict="spam"),
            make_entry(verdict="spam", old_verdict="ham", subject="ours"),
            make_entry(verdict="spam", action="deferred", old_verdict="ham"),
            make_entry(verdict="spam", outgoing=True, sender=b"bo@example.net", recipients=[b"x@far.example"]),
            make_entry(action="release", reason="released"),
            make_entry(reason="released"),
        ]
    )
    report = build_report(settings)
    assert list(report.days) == [date.today() - timedelta(days_ago) for days_ago in range(6, -1, -1)]
    assert report.total == report.days[date.today()] == OutcomeCounts(1, 2, 1, 1, 1, 1, 1, 1)
    assert report.domains == {
        "example.org": report.total._replace(outgoing=0),
        "example.net": OutcomeCounts(delivered=1, outgoing=1, only_old_caught=1),
    }
    assert [entry.subject for entry in report.disagreements] == ["ours", "theirs"]


@pytest.mark.parametrize("zone", ["UTC", "IST-5:30"])
def test_report_starts_at_exact_second_and_splits_days_at_local_midnight(zone, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        try:
            midnight = time.mktime((date.today() - timedelta(1)).timetuple())
            History(load_settings()).add(
                [make_entry(time=midnight + offset) for offset in (-4000, -601, -599, -1, 0, 1)]
            )
            for since, expected in (
                (-600, [2, 2, 0]),
                (-3600, [3, 2, 0]),
                (-4000, [4, 2, 0]),
                (0, [2, 0]),
                (1, [1, 0]),
            ):
                assert [
                    day.delivered for day in build_report(load_settings(), midnight + since).days.values()
                ] == expected
        finally:
            patch.undo()
            time.tzset()


def test_history_and_report_commands_escape_control_characters(home):
    host = Host(home)
    assert host.run_json("history") == []
    assert b"Nothing is recorded" in host.run("report").stdout
    assert not home.exists()
    History(load_settings()).add(
        [make_entry(), make_entry(subject="发票\x1b[2J", verdict="spam", score=9.0, old_verdict="ham")]
    )
    [line] = host.run_json("history", "--subject", "发票", "--sender", "@shop.example", "--since", "1h")
    assert (line["from"], line["recipients"], line["action"]) == ("news@shop.example", ["ann@example.org"], "tag")
    [report] = host.run_json("report")
    assert [(day["delivered"], day["caught"]) for day in (report["days"][-1], *report["domains"])] == [(1, 1)] * 2
    for command in ("history", "report"):
        assert "发票\\x1b[2J" in host.run(command).stdout.decode()


def test_report_counts_correction_under_labeler_domain(trained_filter):
    initial_count = build_report(load_settings()).total.corrected
    for number, user in ((900, "ann@example.org"), (901, "")):
        trained_filter.learn(make_sample(number, spam=True), spam=False, person=user)
    report = build_report(load_settings())
    assert (report.total.corrected - initial_count, report.domains) == (2, {"example.org": OutcomeCounts(corrected=1)})
