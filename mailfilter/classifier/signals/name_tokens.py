"""Splits a person's name, or a display name, into tokens that compare equal despite disguises. Never raises."""

import re
import unicodedata
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

from mailfilter.classifier.signals.lookalikes import compute_skeleton
from mailfilter.text.folding import fold_text

MAX_TOKEN_COUNT = 500

TITLES = frozenset(
    """
    mr mrs ms miss mx dr prof professor sir madam jr sr phd mba cpa esq md ceo cfo coo cto cio cmo gm vp svp evp
    president vice chairman chairwoman chairperson chair chief executive officer director managing manager general
    founder cofounder owner partner head boss principal senior controller treasurer secretary
    总 董 工 副 总裁 总监 总经理 经理 董事 董事长 首席 执行 执行官 财务官 主席 主任 主管 老板 老总 领导 创始人 合伙人
    负责人 法人 书记 秘书长 行长 院长 校长 局长 处长 科长 部长 厂长 所长 会长 社长 先生 女士 小姐 老师 教授 博士
    """.split()
)
# Words that qualify a name without making it another person's.
QUALIFIERS = frozenset(
    """
    via from office board finance accounting hr sales personal private work mobile iphone ipad gmail email mail urgent
    通过 办公室 财务 人事 行政 销售 私人 个人 工作 邮箱 手机 紧急
    """.split()
)
# These qualify a name that follows them. After a name, they make it an organization's.
ORGANIZATION_SUFFIXES = frozenset("公司 集团 中心 部 办".split())

_HAN_CHARACTERS = "\u3400-\u9fff\U00020000-\U000323af"
_REVERSED_TEXT_PATTERN = re.compile("\u202e([^\u202c\u202e]*+)")
_CAMEL_CASE_PATTERN = re.compile("(?<=[a-z])(?=[A-Z])")
_APOSTROPHE_PATTERN = re.compile(r"(?<=\w)['’ʼ](?=\w)")
_DELIMITER_PATTERN = re.compile(r'[()\[\]{}<>|/:;"@!]| -|- ')
# Hangul fillers are letters that are displayed as blank space.
_BLANKS_TABLE = str.maketrans("\u115f\u1160\u3164\uffa0–", "    -")
# Look-alikes that `compute_skeleton` keeps, because they are too weak as evidence in running text or in a domain.
_CONFUSABLES_TABLE = str.maketrans("34ıɩǀłøđħɑвмнтпьβεητχωօսոհ", "eaiillodhabmhtnbbentxwounh")


class Gap(IntEnum):
    """What separates a token from the previous one. DELIMITER includes the start of the text and a change of script."""

    NONE = 0
    SPACE = 1
    COMMA = 2
    DELIMITER = 3


class NameToken(NamedTuple):
    """A folded word, number, Chinese title or single Han character. `key` is equal for confusable texts."""

    text: str
    key: str
    is_han: bool
    gap: Gap

    @property
    def is_initial(self) -> bool:
        return len(self.text) == 1 and not self.is_han


def tokenize_name(name: str) -> list[NameToken]:
    if not name.isascii():
        name = _REVERSED_TEXT_PATTERN.sub(lambda match: match[1][::-1], name).translate(_BLANKS_TABLE)
    name = fold_text(unicodedata.normalize("NFC", _CAMEL_CASE_PATTERN.sub(" ", _APOSTROPHE_PATTERN.sub("", name))))
    tokens: list[NameToken] = []
    for separator, han_text, other_text in _compile_token_pattern().findall(name + "_a")[:-1][:MAX_TOKEN_COUNT]:
        if not tokens or tokens[-1].is_han != bool(han_text) or _DELIMITER_PATTERN.search(separator):
            gap = Gap.DELIMITER
        else:
            gap = Gap.COMMA if "," in separator else Gap.SPACE if separator else Gap.NONE
        text = han_text or other_text
        tokens.append(NameToken(text, han_text or "".join(map(_compute_key, text)), bool(han_text), gap))
    return tokens


@lru_cache(maxsize=4096)
def _compute_key(character: str) -> str:
    """Expand `m` and `w` to the pairs that imitate them, so that the key of a text is that of its parts, joined."""
    return compute_skeleton(character.translate(_CONFUSABLES_TABLE)).replace("m", "rn").replace("w", "vv")


@cache
def _compile_token_pattern() -> re.Pattern[str]:
    """Return a pattern that matches a separator and a token. It is linear only on text that ends with a token."""
    han_words = [word for word in TITLES | QUALIFIERS | ORGANIZATION_SUFFIXES if not word.isascii()]
    alternatives = "|".join(sorted(han_words, key=len, reverse=True))
    return re.compile(rf"([\W_]*+)(?:({alternatives}|[{_HAN_CHARACTERS}])|(\d++|[^\W\d_{_HAN_CHARACTERS}]++))")
