from base64 import b64encode

import pytest

from tests.message.builders import (
    extract_part_text,
    extract_words,
    make_base64_part,
    make_distinct_words,
    make_encoded_word,
    make_html_part,
    make_message,
    make_multipart,
    make_part,
)

OFFER = make_part("bargain lamps")
IMAGE = make_base64_part(b"\x89PNG" * 500, "image/png")


@pytest.mark.parametrize(
    ("encoding", "body", "text"),
    [
        ("base64", b"YmFyZ2FpbiBsYW1wcw", "bargain lamps"),
        ("BASE64 ", b"YmFy Z2Fp\n\nbiBs!YW1\twcw==", "bargain lamps"),
        ("base64", b"YmFy Z2Fp biBs YW1w cw==", "bargain lamps"),
        ("base64", b"YmFyZ2FpbiA=bGFtcHM=", "bargain lamps"),
        ("base64", b"YmFyZ2FpbiBsYW1wcw==\n\n-- \nthe lamp list\n", "bargain lamps -- the lamp list"),
        ("base64", b"this was never encoded\n", "this was never encoded"),
        ("base64", b"bargain lamps\n", "bargain lamps"),
        ("base64", b"".join(b64encode(b"lamp") + b"\n" for _ in range(90)), "lamp" * 90),
        ("quoted-printable", b"bar= \t\ngain caf=c3=a9 1=2 =ZZ=", "bargain café 1=2 =ZZ"),
        ("quoted-printable", b"=E4=BC=\n=9A=E8=AE=AE", "会议"),
        ("no-such", b"bargain", "bargain"),
    ],
)
def test_malformed_transfer_encoding_is_decoded(encoding, body, text):
    assert extract_part_text(make_part(body, "text/plain", f"Content-Transfer-Encoding: {encoding}")) == text


BASE64_MULTIPART = make_multipart(make_base64_part("bargain lamps"))
MIME_STRUCTURES = {
    "nested": make_multipart(make_multipart(OFFER, boundary="edge-2"), IMAGE),
    "one boundary twice": make_multipart(make_multipart(IMAGE), OFFER),
    "inner never closed": make_multipart(make_multipart(IMAGE, boundary="in").replace(b"--in--", b""), OFFER),
    "no boundary named": BASE64_MULTIPART.replace(b'; boundary="edge"', b""),
    "wrong boundary named": BASE64_MULTIPART.replace(b'"edge"', b'"other"'),
    "bare boundary and more": BASE64_MULTIPART.replace(b'"edge"', b"edge type=text"),
    "boundary in sections": BASE64_MULTIPART.replace(b'boundary="edge"', b"boundary*1=ge;\n boundary*0=ed"),
    "spaces after delimiters": BASE64_MULTIPART.replace(b"--edge\n", b"--edge \t\n"),
    "preamble and epilogue": BASE64_MULTIPART.replace(b"\n--edge\n", b"\nuse MIME\n--edge\n") + b"unseen\n",
    "no blank line in part": make_multipart(b"Content-Type: text/plain\nbargain lamps"),
    "no header in part": make_multipart(b"bargain lamps"),
    "no blank line at all": b"bargain lamps\n",
    "stray line in header": b"broken fold\n" + make_base64_part("bargain lamps"),
    "multipart in base64": make_base64_part(BASE64_MULTIPART.partition(b"\n\n")[2], "multipart/mixed; boundary=edge"),
    "forwarded": make_multipart(
        make_part(make_message(make_base64_part("lamps"), make_encoded_word("bargain")), "message/rfc822")
    ),
    "forwarded in base64": make_base64_part(make_message(BASE64_MULTIPART).replace(b"\n", b"\r\n"), "message/rfc822"),
    "digest": make_multipart(b"\n" + make_message(make_base64_part("bargain lamps")), subtype="digest"),
    "type with comment": make_base64_part("<b>bargain</b> lamps", "(x) Text / HTML"),
    "html called plain": make_part("<html><b>bargain</b> lamps"),
    "decoy plain": make_multipart(make_part("decoy"), make_html_part("bargain lamps"), subtype="alternative"),
    "decoy plain last": make_multipart(make_html_part("bargain lamps"), make_part("decoy"), subtype="alternative"),
    "decoy html": make_multipart(make_html_part("decoy"), make_html_part("bargain lamps"), subtype="alternative"),
    "empty html": make_multipart(OFFER, make_html_part("<p> </p>"), subtype="alternative"),
    "choice of many parts": make_multipart(
        make_part("decoy"),
        make_multipart(make_html_part("bargain"), IMAGE, make_part("lamps"), boundary="in"),
        subtype="alternative",
    ),
}


@pytest.mark.parametrize("name", MIME_STRUCTURES)
def test_text_is_extracted_from_mime_structure(name):
    assert extract_part_text(MIME_STRUCTURES[name]) == "bargain lamps"


@pytest.mark.parametrize(
    "fields",
    [
        ['application/pdf; name="合同.pdf"'],
        [b"application/pdf; name=" + "合同.pdf".encode("gbk")],
        [b'application/pdf;\n name="' + make_encoded_word("合同.pdf".encode("gbk"), "gb2312") + b'"'],
        ["application/pdf", "Content-Disposition: inline; FileName*0*=gbk'zh'%BA%CF%CD;\n filename*1*=%AC.pdf"],
        ["application/pdf; name=x", "Content-Disposition: attachment; filename=x; filename*=''%E5%90%88%E5%90%8C.pdf"],
    ],
)
def test_encoded_file_name_is_decoded(fields):
    assert extract_words(make_message(make_multipart(make_base64_part(b"%PDF", *fields)))) == ["合同", "pdf"]


def make_attachments(count, content=b"", content_type="image/gif"):
    return [
        make_part(content, f"{content_type}; name=pad{number}", "Content-Disposition: attachment")
        for number in range(count)
    ]


def make_filler_parts(count, word_count):
    return [make_part(make_distinct_words(word_count, f"p{number}x")) for number in range(count)]


PADDED_PART_FACTORIES = {
    "repeats around": lambda: make_part("minutes agenda " * 9000 + "bargain lamps " + "minutes agenda " * 9000),
    "distinct before": lambda: make_part(make_distinct_words(30_000) + " bargain lamps"),
    "distinct after": lambda: make_part("bargain lamps " + make_distinct_words(30_000)),
    "distinct, then repeats": lambda: make_part(make_distinct_words(30_000) + " bargain lamps" + " agenda" * 30_000),
    "blank lines": lambda: make_part(" \n" * 900_000 + "bargain lamps" + "\n" * 900_000 + "bye"),
    "invisible": lambda: make_part("\u200b\u3000\xa0" * 90_000 + "bargain lamps"),
    "one long word": lambda: make_part("-=" * 90_000 + " bargain lamps " + "x" * 90_000),
    "one random word": lambda: make_part(
        make_distinct_words(600).replace(" ", "") + " bargain lamps " + make_distinct_words(9000)
    ),
    "chinese": lambda: make_part(
        (filler := "下周的例会改到周三，请各部门提前准备好上个季度的材料和计划。" * 900) + "bargain lamps" + filler
    ),
    "past the byte limit": lambda: make_base64_part("agenda " * 2_000_000 + "bargain lamps"),
    "hidden past the byte limit": lambda: make_html_part(
        "<div hidden>" + "agenda " * 2_000_000 + "</div>bargain lamps"
    ),
    "past the tag limit": lambda: make_html_part("<i></i>" * 200_000 + "bargain&#32;lamps"),
    "long parts around": lambda: make_multipart(*make_filler_parts(8, 900), OFFER, *make_filler_parts(16, 900)[8:]),
    "many parts before": lambda: make_multipart(*make_filler_parts(3000, 3), OFFER),
    "many parts after": lambda: make_multipart(OFFER, *make_filler_parts(3000, 3)),
    "many equal parts around": lambda: make_multipart(
        *[make_part("agenda")] * 3000, OFFER, *[make_part("agenda")] * 3000
    ),
    "past the part limit": lambda: make_multipart(*[make_part("", "image/gif")] * 70_000, OFFER),
    "text attachments": lambda: make_multipart(*make_attachments(50, make_distinct_words(900), "text/plain"), OFFER),
    "dashed lines": lambda: make_multipart(make_part("--edge?\n" * 500_000, "image/gif"), OFFER),
    "many names": lambda: make_multipart(*make_attachments(500), make_part("", 'image/gif; name="bargain lamps"')),
    "many fields": lambda: b"X-Pad: x\n" * 100_000 + make_base64_part("bargain lamps"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PADDED_PART_FACTORIES)
def test_padding_does_not_displace_text(name):
    assert {"bargain", "lamps"} <= set(extract_words(make_message(PADDED_PART_FACTORIES[name]())))
