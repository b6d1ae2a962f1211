import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter.text.tokenizer import Tokenizer, TokenizerConfig, normalize_dictionary

SITE_DICTIONARY = normalize_dictionary("云邮盾 500 nz\n信使链路\n卡拉OK\n優惠季 n\n长江 0\n")
PHRASES = (
    "我们 下周 在 南京市长江大桥 附近 开会 研究生命起源 请 准时 参加 云邮盾 信使链路 优惠季 卡拉OK 增值税 的 了 王小堃 "
    "結婚的和尚未結婚的 鑫 㐀 𠀀 3.5% iPhone15 c++ ， 。 、 * - é の"
).split()
tokenize = Tokenizer(TokenizerConfig()).tokenize


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Café CRÈME cafe\u0301", "café crème café"),
        ("Straße İzmir ΟΔΟΣ οδος", "strasse izmir οδοσ οδοσ"),
        ("it’s it's itʼs “so”—yes… a´b", "it s it s it s so yes a b"),
        ("Привет, мир! Отчёт в PDF", "привет мир отчёт в pdf"),
        ("안녕하세요, 회의 자료", "안녕하세요 회의 자료"),
        ("会議のデータを送ります。", "会議 の データ を 送 ります"),
        ("请确认附件。よろしくおねがいします", "请 确认 附件 よろしくおねがいします"),
        ("ﾃﾞｰﾀです", "データ です"),
        ("น้ำ ที่นี่ नमस्ते", "น้ำ ที่นี่ नमस्ते"),
        ("Lamp™ sale🔥now ❤\ufe0fus", "lamp sale now us"),
        ("ＬＡＭＰ 𝓵𝓪𝓶𝓹 ⓛⓐⓜⓟ 🅻🅰🅼🅿 ʟᴀᴍᴘ l\u0336a\u0336m\u0336p\u0336 ﬁt", "lamp lamp lamp lamp lamp lamp fit"),
        ("Pаypаl ВANK lοan да", "paypal bank loan да"),
        ("please \u0440\u0430\u0443 the invoice", "please pay the invoice"),
        ("скидкa на тoвар", "скидка на товар"),
        ("免費課程，歡迎報名", "免费 课程 欢迎 报名"),
        ("\u2f08民币", "人民币"),
        ("新款iPhone手机", "新款 iphone 手机"),
    ],
)
def test_tokenize_returns_folded_words(text, expected):
    assert tokenize(text) == expected.split()


@pytest.mark.parametrize(
    "text",
    [
        "办 理 信 用 卡 贷 款",
        "办理 信用 卡贷 款",
        "办理信 用卡贷 款",
        "办理信用卡贷*款",
        "办★理☆信★用☆卡★贷☆款",
        "办.理.信用卡(贷)款",
        "办 - 理 信__用__卡 贷\u3000款",
        "办，理，信，用，卡，贷，款",
        "办、理、信、用、卡、贷、款",
        "办x理x信x用x卡x贷x款",
        "辦/理/信/用/卡/貸/款",
    ],
)
def test_chinese_split_by_filler_is_joined(text):
    assert tokenize(text) == ["办理", "信用卡", "贷款"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("贷 款", "贷款"),
        ("高，兴", "高 兴"),
        ("我不信。用完了", "我 不信 用 完 了"),
        ("男、女", "男 女"),
        ("东、西、南、北", "东 西 南 北"),
        ("代办 签证，本公 司长 期优 惠", "代办 签证 本 公司 长期 优惠"),
        ("可开 发票", "可开 发票"),
        ("北京 大学", "北京 大学"),
        ("1年2月3日4时", "1 年 2 月 3 日 4 时"),
    ],
)
def test_chinese_gap_is_removed_only_inside_word(text, expected):
    assert tokenize(text) == expected.split()


@pytest.fixture(scope="module", params=["", SITE_DICTIONARY], ids=["plain", "site"])
def tokenizers(request):
    return [Tokenizer(TokenizerConfig(segmenter, request.param)) for segmenter in ("jieba", "rjieba")]


@pytest.mark.slow
@given(st.lists(st.sampled_from([*PHRASES, " "]) | st.characters(min_codepoint=0x4E00, max_codepoint=0x9FFF)))
def test_jieba_and_rjieba_produce_same_tokens(tokenizers, fragments):
    assert tokenizers[0].tokenize("".join(fragments)) == tokenizers[1].tokenize("".join(fragments))


@pytest.mark.parametrize("segmenter", ["jieba", "rjieba"])
def test_site_dictionary_adds_words(segmenter):
    text, expected = "云邮盾的信使链路在優惠季唱卡拉ok", "云邮盾 的 信使链路 在 优惠季 唱 卡拉ok".split()
    assert Tokenizer(TokenizerConfig(segmenter, SITE_DICTIONARY)).tokenize(text) == expected
    assert tokenize(text) != expected


@pytest.mark.parametrize(
    "text", ["云邮盾 500", "# ours\n\n  雲郵盾\t500\tnz  \n", "云邮盾\u3000５００", "\u200b云邮盾\xa0500 NZ"]
)
def test_dictionary_whitespace_comments_and_script_are_normalized(text):
    assert normalize_dictionary(text) == "云邮盾 500"


@pytest.mark.parametrize(
    "line",
    [
        "云邮盾,500",
        "云邮盾，500",
        "云邮盾 信使",
        "云邮盾 -5",
        "云邮盾 1.5",
        "云邮盾、信使",
        "Blue Whale",
        "red hat",
        "蓝鲸 Pro",
    ],
)
def test_invalid_dictionary_line_error_has_line_number(line):
    with pytest.raises(ValueError, match="line 2"):
        normalize_dictionary(f"信使\n{line}")
