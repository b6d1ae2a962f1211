"""RTF, Outlook messages, uuencoded parts, vertical Chinese and other uncommon forms are read as a client shows them."""

import binascii
import io
import re
import struct
import zipfile
from base64 import encodebytes
from email import message_from_bytes, policy

import pytest
from compressed_rtf import compress
from hypothesis import given, settings
from hypothesis import strategies as st

from mailfilter.message.attachments.budget import Budget
from mailfilter.message.attachments.outlook import convert_msg_file
from mailfilter.message.attachments.rtf import extract_rtf_text
from mailfilter.message.parsing import MessageParser
from tests.message import attachment_builders as files
from tests.message.builders import extract_part_text, make_html_part, make_message, make_part
from tests.message.invariants import FRAGMENTS, check_format_invariants

_VERTICAL_ROWS = ["代优欢", "开惠迎", "发保咨", "票真询"]


def parse_attachment(name, data):
    return MessageParser(files.make_message_with_attachment(name, data)).parse_content()


def read_rtf(data):
    return extract_rtf_text(b"{\\rtf1" + data + b"}", Budget(300_000), 20_000)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (rb"{\info{\title no}}{\*\generator no;}{\pict 00ff}a=41\{\\\}", "a=41{\\}"),
        (b" la\r\nmps\\tab oil\\\nwicks", "lamps\toil\nwicks"),
        (rb" a{\v hidden}b\v no\v0 c\v no\plain d", "abcd"),
        (rb"{\fonttbl{\f1\fcharset134 x;}{\f2\fcharset136 y;}}\'e9\f1\'b7\'a2\f2\'b3\\", "é发許"),
        (rb"\deff1{\fonttbl{\f1\fcharset134 x;}}\'b7\'a2", "发"),
        (rb"\uc2\u21457\'b7\'a2\uc0\u-10179\u-8704 a", "发😀a"),
        (rb"{\pict\bin3 }}}}a", "a"),
        (rb"{\shp{\*\shpinst{\sp{\sn no}}{\shptxt box}}}", "box"),
        (rb'{\field{\*\fldinst{HYPER}{LINK "http://a.example/"}}{\fldrslt go}}', "go\nhttp://a.example/"),
    ],
)
def test_rtf_text_matches_display(source, expected):
    assert read_rtf(source) == expected


def test_rtf_over_budget_keeps_earlier_text():
    assert read_rtf(b" lamps" + b"{" * 1_000_000 + b"oil") == "lamps"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from(rb"{ } \ \* \u \uc \bin \f \ansicpg \'b7 \' - 9 55357 \fldinst a".split())))
def test_malformed_rtf_yields_encodable_text(tokens):
    text = read_rtf(b"".join(tokens))
    assert text.encode().decode() == text


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([*FRAGMENTS, b"url?q=", b"amp/", b"?u=", b"%"])))
def test_format_invariants_hold_for_random_fragments(fragments):
    check_format_invariants(b"".join(fragments))


def test_document_part_is_found_through_relationships():
    members = {
        "_rels/.rels": '<Relationship Target="/word/document2.xml" Type="http://x/relationships/officeDocument"/>',
        "word/document2.xml": "<w:t>lamps</w:t>",
        "word/_rels/document2.xml.rels": '<Relationship Target="https://a.example/"/>',
    }
    parsed = parse_attachment("a.docx", files.make_zip(members))
    assert (parsed.text, parsed.file_names) == ("hello lamps https://a.example/", "a.docx")


def test_calendar_html_links_are_extracted():
    invitation = files.make_invitation('X-ALT-DESC;FMTTYPE=text/html:<a href="https://a.example/">join</a>')
    assert parse_attachment("a.ics", invitation).links == (("https://a.example/", "join", "calendar"),)


def test_zip_unicode_path_is_used():
    local_name, name = "发票.exe".encode("gbk"), "发票.exe".encode()
    entry, file = zipfile.ZipInfo("abcd.exe"), io.BytesIO()
    entry.extra = struct.pack("<HHBI", 0x7075, 5 + len(name), 1, binascii.crc32(local_name)) + name
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(entry, "")
    assert parse_attachment("a.zip", file.getvalue().replace(b"abcd.exe", local_name)).file_names == "a.zip 发票.exe"


@pytest.mark.parametrize(
    "part",
    [
        *(make_part("\n".join(map(separator.join, _VERTICAL_ROWS))) for separator in ("｜", " ", "\u3000", " | ")),
        make_part("您好\n代 优 欢\n\n开 惠 迎\n\n发    咨\n\n票    询\n13000000000"),
        make_html_part("<br>".join(map("｜".join, _VERTICAL_ROWS))),
        make_html_part("<table>" + "".join("<tr><td><p>" + "<td><p>".join(row) for row in _VERTICAL_ROWS)),
    ],
)
def test_vertical_chinese_is_read_by_column(part):
    assert re.search("代开发票，优惠(保真)?，欢迎咨询$", extract_part_text(part))


@pytest.mark.timeout(60)
def test_column_search_is_linear_in_table_depth():
    assert extract_part_text(make_html_part("代 开 发 票 " + "<table><tr><td>" * 60_000 + "代")) == "代 开 发 票 代"


def test_horizontal_chinese_gains_no_columns():
    text = "姓 名 张三\n性 别 男士\n年 龄 三十"
    assert extract_part_text(make_part(text)) == text.replace("\n", " ")


@pytest.mark.parametrize("label", ["x-uuencode", "UUENCODE", "x-uue"])
def test_uuencoded_part_is_decoded(label):
    text, field = "cheap lamps 发票 " * 5 + "oil", f"Content-Transfer-Encoding: {label}"
    assert extract_part_text(make_part(files.to_uuencoded("a", text.encode()), "text/plain", field)) == text
    assert extract_part_text(make_part("NOT ENCODED", "text/plain", field)) == "NOT ENCODED"
    archive = make_part(files.to_uuencoded("a", files.make_zip({"b.exe": ""})), "application/zip; name=a.zip", field)
    assert MessageParser(make_message(archive)).parse_content().file_names == "a.zip b.exe"


@pytest.mark.parametrize("line_break", ["\n", "<br>", "<br>\r\n", "</div><div>"])
def test_pgp_armor_in_html_yields_no_words(line_break):
    armor = f"-----BEGIN PGP MESSAGE-----\n\n{encodebytes(bytes(range(200))).decode()}=abcd\n-----END PGP MESSAGE-----"
    html = "<p>before</p><div>" + armor.replace("\n", line_break) + "</div><p>after"
    parsed = MessageParser(make_message(make_html_part(html))).parse_content()
    assert (parsed.text, "encrypted" in parsed.flags) == ("before after", True)


def test_msg_keeps_delivered_header_and_attachments():
    header = (
        "Microsoft Mail Internet Headers Version 2.0\r\nFrom: a@b.example\r\nContent-Type: a/b;\r\n\tc=d\r\n\r\nX: y"
    )
    data = files.make_msg({0x007D001F: header, 0x1000001F: "发票"}, {0x3707001F: "工资.exe", 0x37010102: b"MZ"})
    message = message_from_bytes(convert_msg_file(data), policy=policy.default)
    body, attachment = message.iter_parts()
    assert message.keys() == ["From", "Content-Type"]
    assert (body.get_content(), attachment.get_filename(), attachment.get_content()) == ("发票", "工资.exe", b"MZ")


def test_msg_header_is_built_from_ansi_properties():
    properties = {0x3FFD0003: 936, 0x0037001E: "发票\r\nX: y".encode("gbk"), 0x00390040: 134_116_992_000_000_000}
    streams = files.make_msg_streams(properties | {0x0C1A001E: b"Mei", 0x5D01001E: b"mei@a.example"})
    streams |= files.make_msg_streams({0x39FE001E: b"lee@b.example"}, "__recip_version1.0_#00000000/", 8)
    assert convert_msg_file(files.make_ole_file(streams)).decode().splitlines()[:4] == [
        'From: "Mei" <mei@a.example>',
        "To: lee@b.example",
        "Date: Thu, 01 Jan 2026 00:00:00 -0000",
        "Subject: 发票 X: y",
    ]


def test_msg_html_is_recovered_from_compressed_rtf():
    rtf = (
        rb'{\rtf1\ansi\fromhtml1{\*\htmltag84 <a href="https://a.example/">}\htmlrtf {\b no\htmlrtf0 lamps'
        rb"\htmlrtf }\htmlrtf0{\*\htmltag92 </a>}}"
    )
    parsed = MessageParser(convert_msg_file(files.make_msg({0x10090102: compress(rtf)}))).parse_content()
    assert (parsed.text, parsed.links) == ("lamps", (("https://a.example/", "lamps", "body"),))


def test_msg_with_corrupt_rtf_keeps_plain_body_and_embedded_message():
    streams = files.make_msg_streams({0x1000001F: "see", 0x10090102: b"corrupt"})
    path = "__attach_version1.0_#00000000/__substg1.0_3701000D/"
    streams |= files.make_msg_streams({0x0037001F: "oil", 0x1000001F: "lamps"}, path, 24)
    assert MessageParser(convert_msg_file(files.make_ole_file(streams))).parse_content().text == "see oil lamps"
