"""The links, flags and markup of a parsed message, upstream filters' verdicts and reports, and the message view."""

import pytest

from mailfilter.message.body.links import find_text_links, truncate_links
from mailfilter.message.display import build_message_view, format_message_lines
from mailfilter.message.headers.tagging import Tag, add_tag
from mailfilter.message.headers.upstream_filters import RecordedVerdict, unwrap_spam_report
from mailfilter.message.html.links import Anchor
from mailfilter.message.parsing import MessageParser
from tests.message.attachment_builders import make_attachment, make_message_with_attachment, make_zip
from tests.message.builders import (
    extract_words,
    make_base64_part,
    make_encoded_word,
    make_html_part,
    make_message,
    make_multipart,
    make_part,
)


def extract_flags(raw):
    return set(MessageParser(raw).parse_content().flags) - {"short-body"}


def test_address_fields_are_decoded_and_keep_address_after_long_name():
    raw = (
        b"From: " + make_encoded_word("李梅") + b" <a@example.com>\nReply-To: " + b"x" * 900 + b" <b@example.org>\n\nhi"
    )
    parsed = MessageParser(raw).parse_content()
    assert parsed.sender == "李梅 <a@example.com>"
    assert parsed.reply_to.endswith("x <b@example.org>")


def test_links_are_extracted_from_text_and_html():
    text = "see HTTPS://a.example/x, (http://www.b.example/y) 或www.c.example。ftp://d.example"
    html = '<a href="https://e.example/\n1">our <b>shop</b></a>'
    links = MessageParser(make_message(make_multipart(make_part(text), make_html_part(html)))).parse_content().links
    text_links = [("HTTPS://a.example/x", ""), ("http://www.b.example/y", ""), ("http://www.c.example", "")]
    assert sorted(links) == sorted(Anchor(*link) for link in [*text_links, ("https://e.example/1", "our shop")])


@pytest.mark.parametrize("text", ["请访问", "请访问/x", ",see", "(官网)", "，请访问", "”"])
def test_text_after_host_name_is_not_part_of_link(text):
    assert find_text_links(f"http://a.example{text}") == [Anchor("http://a.example", "")]


@pytest.mark.parametrize(
    "url",
    [
        "http://bank.example中\uff61evil\uff61test/login",
        "http://bank.example中\ufe52evil\ufe52test/login",
        "http://bank.example中%2Eevil%2Etest/login",
        "http://evil.co\xadm/login",
        "http://evil.co\u200bm/login",
        "http://evil.co\uff4d/login",
        "http://www.a.vermögensberater/login",
    ],
)
def test_host_name_that_browser_reads_further_is_not_truncated(url):
    assert find_text_links(url) == [Anchor(url, "")]


def test_link_origin_distinguishes_body_from_identical_attachment():
    attachment = make_part("https://a.example/", "text/plain; charset=utf-8", "Content-Disposition: attachment")
    raw = make_message(make_multipart(make_part("https://a.example/"), attachment))
    assert {link.origin for link in MessageParser(raw).parse_content().links} == {"body", "attachment"}


@pytest.mark.parametrize(
    ("lengths", "expected_count"),
    [([3999, 3998], 2), ([3999, 3999], 1), ([3999, 3997, 1], 2), ([3999, 3998, 1], 1), ([], 0)],
)
def test_links_are_truncated_by_total_length(lengths, expected_count):
    links = [Anchor("x" * length, "") for length in lengths]
    assert truncate_links(links) == tuple(links[:expected_count])


def test_excess_tags_add_marker_and_keep_text():
    parsed = MessageParser(make_message(make_html_part("<b>" * 30_000 + "lamps"))).parse_content()
    assert (parsed.text, "manytags" in parsed.markup) == ("lamps", True)


def test_flags_reflect_message_structure():
    form = "<form><input type=password></form>"
    assert extract_flags(make_message_with_attachment("a.htm", form)) == {"password-form"}
    assert extract_flags(make_message(make_html_part(form))) == set()
    assert (
        extract_flags(make_message_with_attachment("a.png", "x", "image/png"))
        == extract_flags(make_message(make_html_part("<img src=a.png>")))
        == {"image"}
    )
    assert extract_flags(make_message(make_multipart(*[b""] * 3000))) == {"too-complex"}
    assert extract_flags(b"List-Post: <mailto:a@example.org>\n" + make_message()) == {"discussion-list"}
    assert extract_flags(b"List-Post: NO\nList-Id: <a.example.org>\n" + make_message()) == set()
    assert "short-body" in MessageParser(make_message_with_attachment("a.txt", "lamps " * 99)).parse_content().flags
    assert "short-body" not in MessageParser(make_message(make_part("lamps " * 99))).parse_content().flags


@pytest.mark.parametrize(
    "word", ["𝐥𝐚𝐦𝐩", "ʟᴀᴍᴘ", "lаmp", "lοrry", "la\u200bmp", "lam\u064cp", "lａmp", "代\u200b开\u200b票"]
)
def test_obfuscated_words_set_flag(word):
    assert extract_flags(make_message(subject=word)) == {"disguised"}
    assert extract_flags(make_message(make_part(f"{word} {word}, {word}."))) == {"disguised-body"}
    assert extract_flags(make_message(make_part(f"one pasted {word}"))) == set()


def test_zero_width_non_joiner_in_footer_is_not_obfuscation():
    news, address = "News. " * 300, "PO BO\u200cX 7, Spring\u200cfield, M\u200cN "
    assert extract_flags(make_message(make_part(news + address))) == set()
    assert extract_flags(make_message(make_part(address + news))) == {"disguised-body"}


@pytest.mark.parametrize(
    "text",
    [
        "ＶＩＰ会员，ｉＰｈｏｎｅ手机",
        "Привет, это cообщение про iPhone и SMSка",
        "Καλημέρα TNFα 5 μm",
        "👨\u200d👩\u200d👧 Sale❤\ufe0fnow 🇺🇸 🅿\ufe0f",
        "Preview\u200c \u200c\xa0\u034f \u200c\u200b\u200d\ufeff Hello",
        "Donau\xaddampf\xadschiff Vie\u0323\u0302t",
        "می\u200cخواهم",
    ],
)
def test_ordinary_text_is_not_obfuscation(text):
    assert extract_flags(make_message(make_part(f"{text} {text}, {text}."), text)) == set()


def test_folding_removes_obfuscation_and_keeps_valid_marks():
    assert extract_words(make_message(make_part("ɢɪғᴛ"))) == ["gift"]
    assert extract_words(make_message(make_part("la\u064c\u0594mps हिन्दी қағаз"))) == ["lamps", "हिन्दी", "қағаз"]


@pytest.mark.parametrize("content_type", ["message/rfc822", "text/plain"])
def test_spam_report_is_unwrapped_but_scored_whole(content_type):
    original = make_message(make_multipart(make_part("lamps"), make_part("x", "a/b"), boundary="inner"), "offer")
    report = make_message(
        make_multipart(make_part("analysis"), make_part(original, f"{content_type}; x-spam-type=original"))
    )
    assert unwrap_spam_report(report) == unwrap_spam_report(report.replace(b"\n", b"\r\n")) == original
    assert {"analysis", "lamps"} <= set(extract_words(report))
    forwarded = make_message(make_multipart(make_part("look"), make_part(report, "message/rfc822"), boundary="outer"))
    assert (unwrap_spam_report(forwarded), unwrap_spam_report(original)) == (forwarded, original)


def test_recorded_verdict_is_parsed_from_own_and_upstream_fields():
    def parse_verdict(raw):
        return MessageParser(raw).parse_recorded_verdict()

    tagged = add_tag(make_message(), Tag(1.5, 5.0, "unsure", "score"))
    assert parse_verdict(tagged) == RecordedVerdict("unsure", True, "score", 1.5, 5.0)
    assert parse_verdict(tagged.replace(b"X-Mailfilter", b"X-Lost")) == RecordedVerdict("unsure", True, "", 1.5, 5.0)
    upstream_tagged = b"X-Spam-Status: No, score=-0.5\n\trequired=6.0 tests=NONE\n" + make_message()
    assert parse_verdict(upstream_tagged) == RecordedVerdict("ham", False, "", -0.5, 6.0)
    assert parse_verdict(b"X-Mailfilter: spam; reason=score\n" + upstream_tagged) == RecordedVerdict(
        "spam", True, "score"
    )
    assert parse_verdict(b"X-Spam-Flag: YES\n" + make_message()) == RecordedVerdict("spam", False)
    assert parse_verdict(make_message()) is None


def test_message_view_is_printable_text_with_link_targets():
    html = "<p>one\nline<p hidden>no<p>&lt;b&gt; <a href='https://a.example/\u202e'>shop</a>"
    alternatives = make_multipart(make_part("decoy"), make_html_part(html), subtype="alternative", boundary="inner")
    raw = make_message(
        make_multipart(
            alternatives, make_base64_part("a\x1b[2J\nb"), make_attachment("a\u202epiz.zip", make_zip({"b.exe": ""}))
        ),
        "\a会议",
    )
    view = build_message_view(raw)
    assert (view.subject, view.sender, view.is_truncated) == ("会议", "Mei <mei@example.com>", False)
    assert view.text == "one line\n<b> shop\n\na[2J\nb"
    assert view.links == [("https://a.example/", "shop", "body")]
    assert view.attachments == [("application/octet-stream", "apiz.zip", ""), ("", "b.exe", "apiz.zip")]
    assert all(line.isprintable() for line in format_message_lines(raw))
    assert build_message_view(make_message(make_part("lamps\n" * 50_000))).is_truncated
