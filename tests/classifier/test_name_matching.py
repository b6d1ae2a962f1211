"""Which display names show a protected name."""

import random

import pytest

from mailfilter.classifier.signals.name_matching import NameMatcher


def match_name(protected_name, display_name):
    matches = NameMatcher([protected_name], ["acme"]).find_names(display_name)
    return "full" if matches.full else "part" if matches.part else "none"


# Each row has a protected name, the expected match, and display names separated by `;`.
CASES = [
    (
        "张伟明",
        "full",
        "张伟明;張偉明;张 伟 明;张　伟明;伟明 张;伟明张;张\u200b伟\u2060明;张·伟·明;张\u3164伟明;⭐张伟明⭐",
    ),
    (
        "张伟明",
        "full",
        "张伟明总;张伟明 总经理;董事长张伟明;张伟明（CEO）;【总裁办】张伟明;某某公司张伟明;张伟明副总裁",
    ),
    ("张伟明", "full", "张伟明-华光科技;华光科技 张伟明;CEO张伟明;张伟明 David;张伟明1;张伟明董事長"),
    ("张伟明", "part", "张总;張總;张 总;张董;张总经理;董事长 张;伟明总;张先生;张伟明粉丝会;张伟明的助理;欧张伟明"),
    ("张伟明", "none", "张伟;张明伟;章伟明;王总;张三总;张;主张总结;伟明;Weiming Zhang;"),
    ("李明", "full", "李明;李 明;明 李;李明总;财务部李明"),
    ("李明", "none", "李明华;李 明华;李 明 华;王李明;董李明;明李;李明华总;李明公司"),
    ("欧阳娜", "full", "欧阳 娜;娜 欧阳"),
    ("欧阳娜", "part", "欧阳总"),
    ("John Smith", "full", "JOHN  SMITH;Smith, John;smith john;JohnSmith;john.smith;J o h n S m i t h;John_Smith99"),
    ("John Smith", "full", "Dr. John Smith;John Smith, CEO;CEO John Smith;John Smith (Board);John Smith - Foo Ltd"),
    (
        "John Smith",
        "full",
        "John A. Smith;Smith, John A.;Smith, Dr. John;John (Jack) Smith;Acme John Smith;JohnSmithCEO",
    ),
    (
        "John Smith",
        "full",
        "Jоhn Ѕmіth;J0hn Sm1th;John Srnith;John Smlth;Ｊｏｈｎ Ｓｍｉｔｈ;𝐉𝐨𝐡𝐧 𝐒𝐦𝐢𝐭𝐡;Jöhn Smíth;Jøhn Smıth",
    ),
    ("John Smith", "full", "Jo\u200bhn Smi\xadth;\u202ehtimS nhoJ;ЈОНN ЅМІТН;'John Smith' via Staff;John Smith 总经理"),
    ("John Smith", "part", "Mr. Smith;CEO Smith;John Smith Foundation;Friends of John Smith;Mary John Smith"),
    (
        "John Smith",
        "none",
        "John Smithson;Johnny Smith;John;Smith;Jane Smith;Mr. John Doe;John Smith's Bakery;John Paul Smith",
    ),
    ("Ann Lee", "part", "Mary Ann Lee;Dr. Mary Ann Lee;Ann Lee-Wong;Wong, Ann Lee;Lee, Ann Marie"),
    ("Ann Lee", "none", "Joann Lee;Ann Leeds;Anna Lee"),
    ("Zhang Weiming", "full", "Weiming Zhang;Wei Ming Zhang;Wei-Ming ZHANG;ZhangWeiMing;zhangweiming;Zhāng Wěimíng"),
    ("Zhang Wei Ming", "full", "Weiming Zhang;Zhang, Weiming"),
    ("Zhang Wei Ming", "none", "Zhang Ming Wei;Zhang Wei;Zhang Ming"),
    ("Li Na", "full", "Na Li;LiNa"),
    ("Li Na", "none", "Lina;Lina Berg"),
    ("Jürgen Müller", "full", "Juergen Mueller;Jurgen Muller"),
    ("Sean O'Brien", "full", "Sean O’Brien;OBrien, Sean;Sean O Brien"),
    ("Иван Петров", "full", "ПЕТРОВ ИВАН;Ивaн Пeтpoв"),
    ("Finance Director", "full", "FINANCE DIRECTOR"),
    ("Finance Director", "none", "Finance;Director"),
    ("张总", "full", "张总"),
    ("David 张", "full", "张 David"),
]


@pytest.mark.parametrize(("protected_name", "expected", "display_names"), CASES)
def test_display_names(protected_name, expected, display_names):
    actual = {name: match_name(protected_name, name) for name in display_names.split(";")}
    assert actual == dict.fromkeys(actual, expected)


@pytest.mark.parametrize(
    ("protected_names", "display_names"),
    [
        (
            "張偉明;张 伟明;伟明 张;张伟明总;张伟明 总经理;董事长张伟明;张伟明 (CEO);某某公司 张伟明;张伟明 华光科技",
            "张伟明",
        ),
        (
            "Smith, John;Dr. John Smith;John A. Smith;John Smith, Sales;John Smith (Foo);John Smith - Foo Ltd",
            "John Smith",
        ),
        ("John (Jack) Smith;JOHN SMITH, CEO;CEO | John Smith", "John Smith;Smith John"),
        (
            "张伟明 Weiming Zhang;Zhang Weiming (张伟明);张伟明 / Zhang Wei Ming",
            "张伟明;Weiming Zhang;Zhang Weiming 张伟明",
        ),
    ],
)
def test_decorated_entries_protect_plain_name(protected_names, display_names):
    for protected_name in protected_names.split(";"):
        for display_name in display_names.split(";"):
            assert match_name(protected_name, display_name) == "full", protected_name


def test_random_spacing_and_invisible_characters_do_not_hide_name():
    rng = random.Random(1)
    for name in ("张伟明", "John Smith") * 100:
        disguised = "".join(
            character + rng.choice(["", "", " ", ".", "\u200b", "\ufeff", "\xa0"]) for character in name
        )
        assert match_name(name, disguised) == "full", disguised


def test_arbitrary_text_does_not_raise():
    rng = random.Random(2)
    for _ in range(500):
        name, other = (
            "".join(rng.choices("张总董副部 aB1,(（)\"'-_\u202e\u0301ǀ", k=rng.randrange(9))) for _ in range(2)
        )
        assert match_name(name, other) in ("full", "part", "none")
