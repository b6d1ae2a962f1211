import email
import email.policy
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter.classifier.signals.table import SIGNALS_BY_NAME
from mailfilter.message.headers.tagging import Tag, add_tag
from mailfilter.message.parsing import MessageParser
from tests.support.daemon import split_filter_fields, to_crlf
from tests.support.mail import make_message

HAM = Tag(-2.34, 5.0, "ham", "model")
SPAM = Tag(7.26, 5.0, "spam", "model")
HAM_FIELDS = (
    b"X-Spam-Level: \nX-Spam-Status: No, score=-2.3 required=5.0 tests=MAILFILTER_HAM autolearn=no\n"
    b"X-Mailfilter: ham; reason=model\n"
)


def parse_email(raw):
    return email.message_from_bytes(raw, policy=email.policy.default)


def test_spam_tag_adds_spamassassin_fields():
    assert split_filter_fields(add_tag(make_message(), SPAM)) == (
        {
            "X-Spam-Flag": "YES",
            "X-Spam-Level": "*******",
            "X-Spam-Status": "Yes, score=7.3 required=5.0 tests=MAILFILTER_SPAM autolearn=no",
            "X-Mailfilter": "spam; reason=model",
        },
        make_message(),
    )


@pytest.mark.parametrize(
    ("score", "verdict", "expected"),
    [(4.96, "unsure", "score=4.9 "), (5.0, "spam", "score=5.0 "), (-0.01, "ham", "score=0.0 ")],
)
def test_rounded_score_does_not_cross_threshold(score, verdict, expected):
    assert expected in split_filter_fields(add_tag(b"", Tag(score, 5.0, verdict, "model")))[0]["X-Spam-Status"]


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n"])
def test_signal_names_stay_whole_on_one_line_within_smtp_limit(line_ending):
    message, names = make_message().replace(b"\n", line_ending), tuple(SIGNALS_BY_NAME)
    raw = add_tag(message, SPAM._replace(signals=names[:55]))
    assert f" tests=MAILFILTER_SPAM,{','.join(names[:55]).upper()} autolearn=no".encode() + line_ending in raw
    raw = add_tag(message, SPAM._replace(signals=names))
    kept_names = raw.partition(b"MAILFILTER_SPAM,")[2].partition(b" autolearn=no")[0].decode().lower().split(",")
    assert tuple(kept_names) == names[: len(kept_names)] and len(kept_names) >= 55
    assert max(map(len, raw.split(line_ending))) <= 998 and raw.count(b"\n") == raw.count(line_ending)


@pytest.mark.parametrize("line", [b"X-Spam-Flag:\n", b"X-Spam-Flag:\na:\n", b"\rX-Spam-Flag:"])
def test_repeated_fields_use_bounded_memory(line):
    raw = b"To: b\n" + line * 10_000 + b"\n\nbody\n"
    tracemalloc.start()
    try:
        add_tag(raw, HAM)
        assert tracemalloc.get_traced_memory()[1] < 5 * len(raw)
    finally:
        tracemalloc.stop()


def test_spam_level_star_count_is_bounded():
    assert split_filter_fields(add_tag(b"", SPAM._replace(score=1e9)))[0]["X-Spam-Level"] == "*" * 50


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n", b"\r"])
def test_own_fields_use_message_line_ending(line_ending):
    raw = b"X-Spam-Flag: YES\n" + make_message()
    assert add_tag(raw.replace(b"\n", line_ending), HAM) == (HAM_FIELDS + make_message()).replace(b"\n", line_ending)


@pytest.mark.parametrize(
    ("above", "below"),
    [
        (b"From a@example.org Mon Jan  4 10:00:00 2027\n", b"Subject: x\n\nbody\n"),
        (b"\xef\xbb\xbf", b"Subject: x\n\nbody\n"),
        (b" stray\n\tlines\n", b"Subject: x\n\nbody\n"),
        (b"", b"From : a@example.org\n\nbody\n"),
        (b"", b"From nobody"),
        (b"", b"no header\n"),
        (b"", b"\nX-Spam-Flag: in the body\n"),
        (b"", b"Subject: no body"),
        (b"", b""),
    ],
)
def test_own_fields_are_inserted_at_header_start(above, below):
    assert add_tag(above + below, HAM) == above + HAM_FIELDS + below


def test_mbox_line_does_not_determine_line_ending():
    assert add_tag(b"From a\n" + to_crlf(make_message()), HAM) == b"From a\n" + to_crlf(HAM_FIELDS + make_message())


def test_indented_text_does_not_continue_last_own_field():
    assert add_tag(b" ; prefix=x\nmore\n", HAM) == HAM_FIELDS + b"\n ; prefix=x\nmore\n"


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    "forged",
    [
        b"X-Spam-Status: No, score=-9\n",
        b"x-sPAM-fLAG:NO\n",
        b"X-Spam-Status \t: No,\n\tscore=-9\n required=5\n",
        b"X-Mailfilter: ham; reason=released\nX-Spam-Level:\nX-Spam-Level: *\n",
    ],
)
def test_forged_own_fields_are_removed(forged, line_ending):
    chunks = [b"", b"To: b\nX-Spam-Flags: kept\n", b"a stray line\n", b"Subject: X-Spam-Flag: kept\n", b"\n" + forged]
    assert add_tag(forged.join(chunks).replace(b"\n", line_ending), HAM) == b"".join([HAM_FIELDS, *chunks]).replace(
        b"\n", line_ending
    )


def test_own_field_after_bare_cr_is_renamed():
    result = parse_email(add_tag(b"X-Note: a\rx-spam-status: No\r\nTo: b\r\n\r\nbody\r\n", SPAM))
    assert [str(value)[:3] for value in result.get_all("X-Spam-Status")] == ["Yes"]
    assert result["To"] == "b"


@pytest.mark.parametrize("prefix", ["[SPAM]", "【垃圾】", "=?x?q?y?=", "疑似垃圾邮件" * 6, "50% off;"])
@pytest.mark.parametrize(
    ("field", "subject"),
    [
        (b"Subject: hello\n", "hello"),
        (b"SUBJECT:hello\n", "hello"),
        (b"Subject:\n hello\n there\n", "hello there"),
        (b"Subject: =?gbk?b?xOO6ww==?=\n", "你好"),
        (b"Subject:\n", ""),
        (b"", ""),
    ],
)
def test_subject_prefix_is_added_once_and_preserves_parsed_content(prefix, field, subject):
    raw = b"From: a@example.org\n" + field + b"To: b@example.net\n\nSubject: body\n"
    tagged = add_tag(raw, SPAM._replace(subject_prefix=prefix))
    assert str(parse_email(tagged)["Subject"]).strip() == f"{prefix} {subject}".strip()
    assert tagged.endswith(b"To: b@example.net\n\nSubject: body\n")
    assert add_tag(tagged, SPAM._replace(subject_prefix=prefix)).count(b"\n") == tagged.count(b"\n")
    assert (
        parse_email(add_tag(tagged, SPAM._replace(subject_prefix=prefix)))["Subject"] == parse_email(tagged)["Subject"]
    )
    assert MessageParser(tagged).compute_identity() == MessageParser(raw).compute_identity()
    assert MessageParser(tagged, prefix).parse_content() == MessageParser(raw, prefix).parse_content()


def test_note_is_escaped_and_truncated():
    note = "bad\r\nBcc: x@example.org; prefix=hello " + "长" * 500
    fields, rest = split_filter_fields(add_tag(make_message(), HAM._replace(notes=(("cause", note),))))
    assert rest == make_message()
    assert fields["X-Mailfilter"].startswith("ham; reason=model; cause=bad%0D%0ABcc: x@example.org%3B prefix%3Dhello")
    assert len(fields["X-Mailfilter"]) < 300


def test_huge_headers_are_tagged():
    """These inputs would take hours if any step were quadratic."""
    forged = b"X-Spam-Flag: NO\n" * 300_000 + b"X-Spam-Status:" + b"\n " * 1_000_000 + b"\n"
    kept = b"Subject:" + b" " * 2_000_000 + b"\r" * 1_000_000 + b"x\nX-Spam-Flag" + b" " * 2_000_000 + b"\n\n"
    assert split_filter_fields(add_tag(forged + kept, SPAM._replace(subject_prefix="[S]")))[1] == kept.replace(
        b":", b": [S]", 1
    )


LINES = st.sampled_from(
    [b"From: a@b", b"Subject: hi", b"X-Spam-Flag: NO", b"x-mailfilter : ham", b" folded", b"To: \xff", b"Date: now"]
)


@given(st.lists(LINES), st.binary(), st.sampled_from([b"\n", b"\r\n"]))
def test_tagging_changes_neither_identity_nor_excerpt(lines, body, line_ending):
    raw = line_ending.join([b"Message-ID: <1@b>", *lines, b"", body])
    result = add_tag(raw, SPAM)
    assert result.endswith(line_ending * 2 + body)
    assert (MessageParser(result).compute_identity(), MessageParser(result).parse_content()) == (
        MessageParser(raw).compute_identity(),
        MessageParser(raw).parse_content(),
    )
    assert add_tag(result, SPAM) == result


@given(st.lists(st.sampled_from([b"\r", b"\n", b" ", b"From ", b"a:", b"b", b"\0", b"\xef\xbb\xbf"])).map(b"".join))
def test_tagging_preserves_all_input_bytes(raw):
    result = add_tag(raw, HAM)
    offset = result.index(b"X-Spam-Level")
    assert result[:offset] == raw[:offset]
    assert result.endswith(raw[offset:])
