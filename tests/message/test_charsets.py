import pytest

from mailfilter.message.headers.parsing import decode_field
from mailfilter.message.mime.charsets import decode_text
from tests.message.builders import (
    extract_part_text,
    extract_words,
    make_base64_part,
    make_encoded_word,
    make_message,
    make_part,
)

WRONG_LABELS = ["", "us-ascii", "iso-8859-1", "windows-1252", "utf-8", "unknown-8bit", "gb2312", "big5", "iso-2022-jp"]
NON_CHINESE_CASES = [
    ("Schöne Grüße für die Bücher", "iso-8859-1"),
    ("news:\xa0\xa0\xa0\xa0one\xa0\xa0\xa0\xa0two", "iso-8859-1"),
    ("L’été à côté de l’hôtel", "windows-1252"),
    ("Завтра утром привезут новые столы", "koi8-r"),
    ("Завтра утром привезут новые столы", "windows-1251"),
    ("내일 아침에 새 책상이 도착합니다", "euc-kr"),
    ("明日の朝、新しい机が届きます", "shift_jis"),
    ("明日の朝、新しい机が届きます", "euc-jp"),
    ("明日の朝、新しい机が届きます", "iso-2022-jp"),
    ("พรุ่งนี้เช้า โต๊ะใหม่ จะมาถึง", "tis-620"),
]


@pytest.mark.parametrize("label", WRONG_LABELS)
@pytest.mark.parametrize(
    ("text", "charset"),
    [
        ("会议通知", "gbk"),
        ("报价", "gbk"),
        ("免費課程", "gbk"),
        ("會議通知", "big5"),
        ("免費", "big5"),
        ("Re: 請查收 order 17", "big5"),
        ("王堃明天到北京开会", "gbk"),
        ("会议通知", "utf-8"),
        ("naïve café", "utf-8"),
    ],
)
def test_short_text_is_decoded_regardless_of_label(text, charset, label):
    assert decode_text(text.encode(charset), label.encode()) == text


@pytest.mark.parametrize("label", ["koi8-r", "euc-kr", "shift_jis", "iso-8859-2", "utf-16"])
def test_chinese_sentence_overrides_non_chinese_label(label):
    text = "我们下个星期一在会议室开会，请大家准时参加"
    assert decode_text(text.encode("gbk"), label.encode()) == text


@pytest.mark.parametrize(("text", "charset"), NON_CHINESE_CASES)
def test_non_chinese_text_is_decoded_with_its_charset(text, charset):
    for label in (charset, ""):
        assert decode_text(text.encode(charset), label.encode()) == text
    for word in text.split():
        assert decode_text(word.encode(charset), charset.encode()) == word


@pytest.mark.parametrize(
    ("label", "codec"),
    [
        *[(label, "gbk") for label in ("CP936", "GB_2312-80", "'gb2312'", "csGB2312", "euc-cn", "chinese")],
        ("x-x-big5", "big5"),
        ("hz-gb-2312", "hz"),
        ("utf-7", "utf-7"),
        ("UTF8", "utf-8"),
        ("utf-16be", "utf-16-be"),
        ("unicode", "utf-16"),
        ("gb2312", "utf-16"),
        ("", "utf-32"),
        ("utf-16", "utf-8"),
    ],
)
def test_charset_aliases_and_byte_order_marks_are_recognized(label, codec):
    assert decode_text("今天 ok".encode(codec), label.encode()) == "今天 ok"


@pytest.mark.parametrize("label", ["hex", "rot13", "zlib", "idna", "unicode_escape", "\0"])
def test_python_specific_codec_label_is_ignored(label):
    assert decode_text(rb"41 \x41", label.encode()) == r"41 \x41"


def test_gbk_that_is_valid_utf8_is_decoded_as_gbk():
    assert decode_text("学校".encode("gbk")) == "学校"


def test_chinese_is_detected_long_after_isolated_high_byte():
    assert decode_text(b"\xa9 " + b"news " * 200 + "會議通知".encode("big5")).endswith(" 會議通知")


@pytest.mark.parametrize(
    ("rule_character", "text", "charset"),
    [
        ("─", "我们下午在三楼开会", "gbk"),
        ("━", "明日の朝、届きます", "shift_jis"),
        ("▽", "내일 아침에 새 책상이 도착합니다", "euc-kr"),
    ],
)
def test_charset_is_detected_after_repeated_character(rule_character, text, charset):
    text = f"{rule_character * 160}\n{text}"
    assert decode_text(text.encode(charset)) == text


def test_invalid_byte_becomes_one_replacement_character():
    assert decode_text("会议通知".encode() * 4 + b"\xff" + "下午".encode(), b"utf-8") == "会议通知" * 4 + "\ufffd下午"


@pytest.mark.parametrize("content_type", ["text/html", "text/html; charset=iso-8859-1", "text/html; charset=none"])
@pytest.mark.parametrize(
    "meta", ["<meta charset={}>", '<META http-equiv="Content-Type"\ncontent="text/html; CHARSET={}">']
)
@pytest.mark.parametrize(("text", "charset"), [("да", "koi8-r"), ("鑫", "big5"), ("你好", "hz-gb-2312")])
def test_meta_charset_overrides_default_label(content_type, meta, text, charset):
    assert (
        extract_part_text(make_base64_part(meta.format(charset).encode() + text.encode(charset), content_type)) == text
    )


def test_detected_charset_overrides_incorrect_meta_charset():
    assert extract_part_text(make_part("<meta charset=gb2312>会议通知", "text/html")) == "会议通知"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (make_encoded_word("会议".encode()[:4]) + b"\n\t" + make_encoded_word("会议".encode()[4:], "UTF-8"), "会议"),
        (b"=?gbk?q?=BB=E1=D2?==?gbk?b?6Q==?=", "会议"),
        (make_encoded_word("会".encode("gbk"), "gbk") + b" " + make_encoded_word("议"), "会议"),
        (b"Re:=?utf-8*en?Q?two words?=!", "Re:two words!"),
        (b"=?utf-8?q?why?_not?=", "why? not"),
        (b"=?utf-8?B?5Lya6K6u", "会议"),
        (b"=??B?5Lya6K6u?=", "会议"),
        (make_encoded_word("通知") + " 会议".encode("gbk"), "通知 会议"),
        (b"is 2+2 =? 4", "is 2+2 =? 4"),
    ],
)
def test_encoded_words_are_decoded(value, text):
    assert decode_field(value) == text


def test_raw_subject_is_decoded_with_body_charset():
    assert extract_words(make_message(make_part("", "text/plain; charset=koi8-r"), "да".encode("koi8-r"))) == ["да"]
