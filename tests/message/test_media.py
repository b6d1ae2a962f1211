"""PDF files and QR codes, through the real decoders in their child process."""

import subprocess
import sys
from base64 import b64encode
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mailfilter.concurrency import limited_process
from mailfilter.message.display import format_message_lines
from mailfilter.message.media import decoder
from mailfilter.message.parsing import MessageParser
from tests.message import media_builders as media
from tests.message.attachment_builders import make_attachment, make_message_with_attachment, make_ole_file, make_zip
from tests.message.builders import (
    extract_words,
    make_base64_part,
    make_html_part,
    make_message,
    make_multipart,
    make_part,
)
from tests.message.media_builders import encode_image, make_pdf, make_pdf_text, make_qr_image, make_qr_png

URL = "https://scan.example/a?b=1"
QR_LINKS = [(URL, "qr_code")]


def parse_parts(*parts):
    return MessageParser(make_message(make_multipart(*parts))).parse_content()


def extract_links(*parts):
    return [(link.target, link.origin) for link in parse_parts(*parts).links]


def make_transparent_code(level):
    code = make_qr_image(URL)
    return Image.merge("LA", (Image.new("L", code.size, level), ImageOps.invert(code))).convert("RGBA")


def make_poster(size, module_size):
    poster = Image.linear_gradient("L").resize(size)
    poster.paste(make_qr_image(URL, module_size, 4 * module_size), (300, 500))
    return poster.convert("RGB")


def render_merged_table():
    rows = [
        "".join(
            f"<td colspan={len(list(run))} style='height:4px;background:{'#123' if is_dark else 'white'}'></td>"
            for is_dark, run in groupby(row)
        )
        for row in media.make_qr_modules(URL)
    ]
    return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>"


FILE_FACTORIES = {
    **{
        name: lambda name=name: encode_image(make_qr_image(URL).convert("RGB"), name)
        for name in ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "AVIF")
    },
    "one pixel per module": lambda: encode_image(make_qr_image(URL, 1, 0)),
    "inverted": lambda: encode_image(ImageOps.invert(make_qr_image(URL))),
    "mirrored": lambda: encode_image(ImageOps.mirror(make_qr_image(URL))),
    "rotated": lambda: encode_image(make_qr_image(URL, 8).rotate(30, expand=True, fillcolor=255)),
    "black on transparent": lambda: encode_image(make_transparent_code(0)),
    "white on transparent": lambda: encode_image(make_transparent_code(255)),
    "transparent palette entry": lambda: encode_image(make_qr_image(URL).convert("P"), "GIF", transparency=255),
    "truncated": lambda: make_qr_png(URL)[:-16],
    "large JPEG": lambda: encode_image(make_poster((2400, 3000), 8), "JPEG"),
    "large PNG": lambda: encode_image(make_poster((1500, 2000), 6)),
    "Word": lambda: make_zip({"word/document.xml": "", "word/media/image1.bin": make_qr_png(URL)}),
    "Excel": lambda: make_zip({"xl/workbook.xml": "", "xl/media/image1.png": make_qr_png(URL)}),
    "OpenDocument": lambda: make_zip({"content.xml": "", "Pictures/1.png": make_qr_png(URL)}),
    "Word 97": lambda: make_ole_file({"Data": bytes(100) + make_qr_png(URL) + bytes(5000)}),
    "PDF shapes": lambda: make_pdf(b"", media.make_pdf_qr_code(URL)),
    "PDF image": lambda: encode_image(make_poster((1240, 1754), 5), "PDF", resolution=150),
    "forwarded": lambda: make_message(make_base64_part(make_qr_png(URL), "image/png")),
}
PAGE_FACTORIES = {
    "data URL": lambda: f"<img src='data:image/png;base64,{b64encode(make_qr_png(URL)).decode()}'>",
    "pre": lambda: f"<p>Scan</p><pre>{media.render_qr_half_blocks(URL)}</pre>",
    "references": lambda: media.render_qr_text(URL, "&#9608;&#x2588;", "&nbsp;&nbsp;", "<br>\n  "),
    "transparent blocks": lambda: media.render_qr_text(URL, "█", "<span style='color: transparent'>█</span>", "<br>"),
    "cells": lambda: media.render_qr_table(URL),
    "indented cells": lambda: media.render_qr_table(
        URL, '\n <TD STYLE="background-color: rgb(0, 0, 80)">&nbsp;</TD>', '\n <TD BGCOLOR="#FFFFFF"> </TD>'
    ),
    "classes": lambda: (
        "<style>.b{background:#000}</style>" + media.render_qr_table(URL, "<td class=b>", "<td class=w>")
    ),
    "dark table": lambda: media.render_qr_table(URL, "<td></td>", "<td bgcolor=white></td>", "bgcolor=black"),
    "merged cells": render_merged_table,
}
TEXT_FACTORIES = {
    "full blocks": lambda: media.render_qr_text(URL),
    "half blocks": lambda: media.render_qr_half_blocks(URL),
    "inverted": lambda: media.render_qr_half_blocks(URL, "█▄▀ ", margin=2),
    "squares": lambda: media.render_qr_text(URL, "■", "□"),
    "emoji": lambda: media.render_qr_text(URL, "⬛\ufe0f", "⬜\ufe0f"),
    "quoted": lambda: "> " + media.render_qr_text(URL, line_break="\n> "),
}


@pytest.mark.parametrize("name", FILE_FACTORIES)
def test_qr_code_in_file_becomes_link(name):
    assert extract_links(make_attachment("file", FILE_FACTORIES[name]())) == QR_LINKS


@pytest.mark.parametrize("name", PAGE_FACTORIES)
def test_qr_code_in_html_becomes_link(name):
    assert extract_links(make_html_part(PAGE_FACTORIES[name]())) == QR_LINKS


@pytest.mark.parametrize("name", TEXT_FACTORIES)
def test_qr_code_in_plain_text_becomes_link(name):
    assert extract_links(make_part(f"Scan this:\n{TEXT_FACTORIES[name]()}\nThanks")) == QR_LINKS


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.text("abcXYZ019-_", max_size=150))
def test_drawn_qr_code_round_trips(path):
    url = f"https://a.example/{path}"
    assert extract_links(make_part(media.render_qr_text(url))) == [(url, "qr_code")]
    assert extract_links(make_html_part(media.render_qr_table(url))) == [(url, "qr_code")]


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ("HTTPS://SCAN.EXAMPLE/A", ["HTTPS://SCAN.EXAMPLE/A"]),
        ("scan.example.com/a", ["http://scan.example.com/a"]),
        ("请访问 https://scan.example/a，谢谢", ["https://scan.example/a"]),
        ("https://scan.example/\0\ta", ["https://scan.example/a"]),
        ("01,10,044001900111,12345678,100.00,20270105,", []),
        ("wxp://f2f0abcdef", []),
        ("WIFI:S:office;T:WPA;P:secret;;", []),
    ],
)
def test_only_web_addresses_in_payload_become_links(payload, expected):
    assert [target for target, _ in extract_links(make_attachment("a.png", make_qr_png(payload)))] == expected


@pytest.mark.parametrize("user_password", [None, b""])
@pytest.mark.parametrize(("name", "prefix"), [("a.pdf", b""), ("a", b"junk\n")])
def test_pdf_text_and_links_are_extracted(user_password, name, prefix):
    pages = make_pdf_text("Call for a refund"), make_pdf_text("代开发票"), make_pdf_text("see www.text.example")
    pdf = make_pdf(*pages, link_targets=[URL, "mailto:a@b.example"], user_password=user_password)
    parsed = parse_parts(make_part("hello"), make_attachment(name, prefix + pdf))
    assert parsed.text == "hello Call for a refund 代开发票 see www.text.example"
    assert [(link.target, link.origin) for link in parsed.links] == [(URL, "pdf"), ("http://www.text.example", "pdf")]
    assert parsed.flags == {"short-body"}


def test_pdf_header_is_found_late_and_file_without_one_starts_no_decoder(monkeypatch):
    late_header_pdf = b" " * 900 + make_pdf(make_pdf_text("late header"))
    assert "late header" in MessageParser(make_message_with_attachment("a.pdf", late_header_pdf)).parse_content().text
    monkeypatch.setattr(decoder, "run_limited", lambda *_: pytest.fail("a decoder was started"))
    assert MessageParser(make_message_with_attachment("a.pdf", b"removed")).parse_content().file_names == "a.pdf"


def test_pdf_with_user_password_is_flagged():
    parsed = parse_parts(make_attachment("a.pdf", make_pdf(make_pdf_text("secret"), user_password=b"1234")))
    assert (parsed.text, parsed.flags) == ("", {"short-body", "encrypted-document"})


@pytest.mark.parametrize("width", [57, 380])
def test_qr_code_of_any_size_is_read_among_pdf_rules(width):
    rules = b"".join(b"20 %d 550 0.5 re f\n" % offset for offset in range(500, 800, 15))
    assert extract_links(make_attachment("a.pdf", make_pdf(rules + media.make_pdf_qr_code(URL, width)))) == QR_LINKS


def test_only_first_pdf_pages_are_read():
    pdf = make_pdf(*[make_pdf_text(f"page{number}") for number in range(50)])
    assert parse_parts(make_attachment("a.pdf", pdf)).text == "page0 page1 page2 page3 page4"


def test_message_view_shows_pdf_text_and_qr_link():
    pdf = make_pdf(make_pdf_text("overdue") + media.make_pdf_qr_code(URL))
    assert {"overdue", f"[link] {URL}"} <= set(format_message_lines(make_message_with_attachment("a.pdf", pdf)))


def test_padding_displaces_neither_qr_link_nor_body_link():
    padding = [f"https://pad{number}.example/{'x' * 390}" for number in range(40)]
    code = make_attachment("a.png", make_qr_png(URL))
    logos = [make_base64_part(media.make_blank_png(40, 40), "image/png")] * 50
    assert QR_LINKS[0] in extract_links(make_part(" ".join(padding)), *logos, code)
    links = extract_links(
        make_part("https://body.example"), make_attachment("a.pdf", make_pdf(b"", link_targets=padding)), code
    )
    assert {QR_LINKS[0], ("https://body.example", "body")} <= set(links)


@pytest.mark.parametrize(
    "make_file",
    [
        media.make_pdf_bomb,
        lambda: media.make_blank_png(60_000, 10_000),
        lambda: make_zip({"word/document.xml": "", "word/media/a.png": b"\x89PNG\r\n" + bytes(20 << 20)}),
        lambda: b"%PDF-1.7\ncorrupt",
        lambda: b"\x89PNG\r\ncorrupt",
    ],
    ids=["PDF bomb", "PNG bomb", "zip bomb", "corrupt PDF", "corrupt PNG"],
)
def test_hostile_file_does_not_affect_other_parts(make_file):
    code = make_attachment("b", make_qr_png(URL) + bytes(300_000))
    parsed = parse_parts(make_part("hello"), make_attachment("a", make_file()), code)
    assert (parsed.text, [link.target for link in parsed.links]) == ("hello", [URL])


def test_text_survives_rendering_timeout_and_message_budget_ends_decoding(monkeypatch):
    monkeypatch.setattr(limited_process, "CPU_TIMEOUT", 0.4)
    monkeypatch.setattr(decoder, "MAX_CPU_SECONDS", 0.7)
    attachments = [make_attachment("a.pdf", media.make_slow_pdf("slow" + "w" * count)) for count in range(4)]
    assert len(parse_parts(*attachments).text.split()) == 2


def test_missing_interpreter_leaves_attachment_unread(monkeypatch):
    monkeypatch.setattr(limited_process, "_idle_processes", [])
    monkeypatch.setattr(sys, "executable", "/nonexistent")
    assert extract_words(make_message_with_attachment("a", make_pdf(make_pdf_text("unread")))) == ["hello", "a"]


def test_parent_imports_no_decoder_library():
    source = """
import sys
from mailfilter.message.parsing import MessageParser

MessageParser(b"Content-Type: text/html\\n\\n<table><td>hello").parse_content()
assert "mailfilter.concurrency.limited_process" not in sys.modules
assert MessageParser(sys.stdin.buffer.read()).parse_content().links
assert not {"PIL", "pypdfium2", "zxingcpp"} & set(sys.modules)
"""
    raw = make_message_with_attachment("a.pdf", make_pdf(media.make_pdf_qr_code(URL)))
    subprocess.run([sys.executable, "-c", source], input=raw, check=True)
