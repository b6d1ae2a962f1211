"""Text and file names are extracted from attachments, and a corrupt or crafted file affects only its own contents."""

import gzip
import random
import struct
import tarfile
from base64 import encodebytes

import pytest

from mailfilter.message.parsing import MessageParser
from tests.message import attachment_builders as files
from tests.message.attachment_builders import make_attachment, make_message_with_attachment, make_zip
from tests.message.builders import (
    extract_part_text,
    extract_words,
    make_base64_part,
    make_html_part,
    make_message,
    make_multipart,
    make_part,
)

_SVG_DOCUMENT = '<svg xmlns="http://www.w3.org/2000/svg"><text>lamps</text></svg>'
_LONG_NAME_PROPERTY = struct.pack("<HHII", 0x1F, 0x3707, 1, 20) + "工资明细.docx\0".encode("utf-16-le")
_DOCX_RUNS = (
    '<w:p><w:r><w:t>la</w:t></w:r><w:r><w:t xml:space="preserve">mps &amp;</w:t></w:r></w:p><w:p><w:t>发票</w:t></w:p>'
)
_INNER_MESSAGE = make_message(
    make_multipart(make_part("decoy"), make_html_part("<p>lamps"), subtype="alternative", boundary="inner"), "offer"
)
_GBK_NAME_ZIP = make_zip({"abcd.exe": ""}).replace(b"abcd", "发票".encode("gbk"))

# File name -> (content, expected text).
TEXT_CASES = {
    "a.htm": (b"<p>lam<b>ps</b>", "lamps"),
    "page": (b"<!DOCTYPE html><p>lamps", "lamps"),
    "wide.html": ("<p>lamps".encode("utf-16"), "lamps"),
    "a.svg": (_SVG_DOCUMENT.encode(), "lamps"),
    "a.txt": (b"lamps", "lamps"),
    "a.eml": (_INNER_MESSAGE, "offer lamps"),
    "message": (_INNER_MESSAGE, "offer lamps"),
    "a.ics": (files.make_invitation('SUMMARY;ALTREP="cid:x":la', " mps\\, oil\\nwicks").encode(), "lamps, oil wicks"),
    "a.docx": (files.make_docx(_DOCX_RUNS), "lamps & 发票"),
    "a.xlsx": (make_zip({"xl/workbook.xml": "", "xl/sharedStrings.xml": "<si><t>a</t></si><si><t>b</t></si>"}), "a b"),
    "inline.xlsx": (make_zip({"xl/workbook.xml": "", "xl/worksheets/sheet1.xml": "<c><is><t>a</t></is></c>"}), "a"),
    "a.odt": (make_zip({"content.xml": "<text:p>a<text:span>b</text:span></text:p><text:p>c</text:p>"}), "ab c"),
    "a.doc": (files.make_doc("café\r", "代开发票"), "café 代开发票"),
    "a.xls": (files.make_xls("lamps", "发票"), "lamps 发票"),
    "a.msg": (files.make_ole_file({"__substg1.0_1000001F": "lamps".encode("utf-16-le")}), "lamps"),
    "html.msg": (
        files.make_msg({0x0037001F: "oil", 0x10130102: b"<p>lamps"}, {0x37010102: b"<html>wicks"}),
        "oil lamps wicks",
    ),
    "rtf.doc": (rb"{\rtf1\ansicpg936{\fonttbl{\f0 Arial;}}la{\b mps}\par\'b7\'a2\u31080?}", "lamps 发票"),
    "html.ics": (files.make_invitation("X-ALT-DESC;FMTTYPE=text/html:<p>la<b>m", " ps</b>&amp\\;").encode(), "lamps&"),
    "a.p7m": (files.make_signed_data(make_part("cheap lamps"), chunk_size=7), "cheap lamps"),
    "winmail.dat": (files.make_tnef((0x800C, b"oil"), (0x8010, b"a.htm\0"), (0x800F, b"<p>lamps")), "oil lamps"),
}
# Archive name -> (content, expected member names).
ARCHIVE_CASES = {
    "a.zip": (make_zip({"in/": "", "in/a.pdf.exe": "", "发票.txt": ""}), ["in/a.pdf.exe", "发票.txt"]),
    "gbk.zip": (_GBK_NAME_ZIP, ["发票.exe"]),
    "nested.zip": (make_zip({"b.zip": make_zip({"c.js": ""})}), ["b.zip", "c.js"]),
    "posing.zip": (make_zip({"word/document.xml": "", "a.exe": ""}), ["word/document.xml", "a.exe"]),
    "old.rar": (files.make_rar4(b"a.txt", "发票.scr".encode("gbk")), ["a.txt", "发票.scr"]),
    "new.rar": (files.make_rar5(b"a.txt", "发票.scr".encode()), ["a.txt", "发票.scr"]),
    "a.7z": (files.make_7z("a.txt", "发票.lnk"), ["a.txt", "发票.lnk"]),
    "a.tar": (files.make_tar("a.txt", "发票.exe"), ["a.txt", "发票.exe"]),
    "a.tgz": (gzip.compress(files.make_tar("a", "b.exe", tar_format=tarfile.GNU_FORMAT), mtime=0), ["a", "b.exe"]),
}


def parse_message(raw):
    return MessageParser(raw).parse_content()


def list_attachments(raw):
    return list(parse_message(raw).attachments)


@pytest.mark.parametrize("content_type", ["application/octet-stream", "image/png"])
@pytest.mark.parametrize("name", TEXT_CASES)
def test_attachment_text_is_extracted_regardless_of_content_type(name, content_type):
    data, text = TEXT_CASES[name]
    assert parse_message(make_message_with_attachment(name, data, content_type)).text == f"hello {text}"


@pytest.mark.parametrize("name", ARCHIVE_CASES)
def test_archive_members_are_listed(name):
    data, names = ARCHIVE_CASES[name]
    assert list_attachments(make_message_with_attachment(name, data, "a/b")) == [
        ("a/b", name, ""),
        *[("", member_name, name) for member_name in names],
    ]
    assert parse_message(make_message_with_attachment(name, data)).file_names.split() == [name, *names]


def test_long_file_name_keeps_extension():
    name = "x" * 300 + ".exe"
    for data in (make_zip({name: ""}), files.make_tar(name), files.make_tar(name, tar_format=tarfile.GNU_FORMAT)):
        assert list_attachments(make_message_with_attachment("a", data))[1][1].endswith("x.exe")


def test_many_documents_do_not_displace_executable():
    names = [f"{number}.txt" for number in range(300)]
    names[150] = "a.exe"
    assert ("", "a.exe", "a.zip") in list_attachments(
        make_message_with_attachment("a.zip", make_zip(dict.fromkeys(names, "")))
    )


def test_encrypted_archive_sets_flag():
    encrypted_zip = make_zip({"a.txt": ""}).replace(b"\x14\0\0\0\x08", b"\x14\0\1\0\x08")
    for data in (encrypted_zip, files.make_rar4(b"a", flags=4), files.make_rar4(main_flags=0x80)):
        assert "encrypted-archive" in parse_message(make_message_with_attachment("a", data)).flags
    assert not any(
        "encrypted" in " ".join(parse_message(make_message_with_attachment(name, data)).flags)
        for name, (data, _) in ARCHIVE_CASES.items()
    )


def test_tnef_long_file_names_are_extracted():
    data = files.make_tnef(
        (0x9002, b""), (0x8010, b"A~1.DOC\0"), (0x9005, _LONG_NAME_PROPERTY), (0x9002, b""), (0x8010, b"b\0")
    )
    assert parse_message(make_message_with_attachment("winmail.dat", data)).file_names == "winmail.dat 工资明细.docx b"


def test_document_links_are_extracted():
    link = '<Relationship Target="https://example.org/?a&amp;b" TargetMode="External"/>'
    raw = make_message_with_attachment("a.docx", files.make_docx("", **{"word/_rels/document.xml.rels": link}))
    assert parse_message(raw).links == (("https://example.org/?a&b", "", "document"),)


def test_invitation_is_extracted_with_html_alternative():
    invitation = make_part(files.make_invitation("LOCATION:lamps"), "text/calendar")
    assert (
        extract_part_text(
            make_multipart(make_part("decoy"), make_html_part("<p>come"), invitation, subtype="alternative")
        )
        == "come lamps"
    )


def test_inline_text_with_container_prefix_is_extracted():
    assert "lamps" in extract_part_text(make_part("BEGIN:VCALENDAR\nlamps", "text/plain; name=a"))


def test_smime_yields_signed_content_and_no_ciphertext():
    content_type = "application/pkcs7-mime; name=smime.p7m"
    signed = parse_message(
        make_message(make_base64_part(files.make_signed_data(make_html_part("<p>lamps " * 50)), content_type))
    )
    assert (signed.text.split(), signed.attachments, signed.flags) == (["lamps"] * 50, (), set())
    encrypted = parse_message(make_message(make_base64_part(bytes.fromhex("308006092a864886f70d010703"), content_type)))
    assert (encrypted.text, encrypted.flags) == ("", {"encrypted", "short-body"})


@pytest.mark.parametrize("quote", ["", "> "])
def test_ascii_armor_is_removed_and_embedded_words_are_kept(quote):
    ciphertext = encodebytes(random.Random(1).randbytes(400)).decode()
    block = f"-----BEGIN PGP MESSAGE-----\n\n{ciphertext}=a1B2\n-----END PGP MESSAGE-----\n"
    assert extract_words(
        make_message(make_part("oil\n" + "".join(quote + line for line in block.splitlines(True))))
    ) == ["oil"]
    assert "lamps" in extract_words(make_message(make_part(block.replace("=a1B2", "cheap lamps"))))


@pytest.mark.parametrize("size", [10, 90, 100])
def test_uuencoded_file_name_is_extracted(size):
    parsed = parse_message(make_message(make_part(f"oil\n{files.to_uuencoded('a.exe', bytes(range(size)))}lamps\n")))
    assert (parsed.text, parsed.file_names) == ("oil lamps", "a.exe")
    assert "CHEAP LAMPS" in extract_part_text(make_part("begin 644 a\nCHEAP LAMPS\nMORE\n`\nend\n"))


def test_flowed_text_is_joined_only_with_delsp():
    body = "> la \n> mps and  \noil \n\nwicks\n-- \nMei"
    assert (
        extract_part_text(make_part(body, 'text/plain; format=flowed; DelSp="Yes"')) == "> lamps and oil wicks -- Mei"
    )
    assert extract_part_text(make_part("la \nmps", "text/plain; format=flowed")) == "la mps"


def test_rtl_override_text_is_extracted_in_display_order():
    parsed = parse_message(make_message(make_part("oil \u202espmal paehc\u202c wicks \u202e\nmore"), "\u202ereffo"))
    assert (parsed.subject, parsed.text) == ("offer", "oil cheap lamps wicks more")
    assert "rtl-override" in parsed.flags


def test_declared_entities_are_not_expanded():
    xml = '<!DOCTYPE a [<!ENTITY b "lamps"><!ENTITY c SYSTEM "other.xml">]><w:t>oil &b; &c;</w:t>'
    assert (
        parse_message(make_message_with_attachment("a.docx", make_zip({"word/document.xml": xml}))).text
        == "hello oil &b; &c;"
    )


def test_zip_bomb_is_truncated_and_later_attachments_are_extracted():
    bomb = make_attachment("a.docx", files.make_docx("<w:t>oil </w:t>" * 500_000))
    parsed = parse_message(
        make_message(
            make_multipart(bomb, bomb, bomb, make_attachment("b.htm", "<p>lamps"), make_attachment("c.exe", "MZ"))
        )
    )
    assert (set(parsed.text.split()), parsed.file_names) == ({"oil", "lamps"}, "a.docx b.htm c.exe")


def test_archive_nesting_depth_is_limited():
    data = b""
    for depth in range(20):
        data = make_zip({f"{depth}.zip": data})
    assert parse_message(make_message_with_attachment("a.zip", data)).file_names == "a.zip 19.zip 18.zip 17.zip 16.zip"


@pytest.mark.parametrize("name", TEXT_CASES | ARCHIVE_CASES)
def test_corrupt_attachment_keeps_body_and_file_name(name):
    rng = random.Random(name)
    for _ in range(30):
        data = bytearray((TEXT_CASES | ARCHIVE_CASES)[name][0])
        for _ in range(4):
            data[rng.randrange(min(len(data), 1500))] = rng.choice([0, 255, rng.randrange(256)])
        parsed = parse_message(make_message_with_attachment(name, bytes(data)))
        assert "hello" in parsed.text and name in parsed.file_names
