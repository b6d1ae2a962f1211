"""Recognizes the wording of common scams, so that they are caught before a site has learned them. Never raises.

Honest mail uses each of these keywords too, so a signal needs several of them, including a core one.
"""

import re
from functools import cache
from typing import NamedTuple

from mailfilter.text.words import WORD_SEPARATOR_TABLE

_MAX_SCANNED_LENGTH = 2000
_MIN_KEYWORD_COUNT = 4


class _Keywords(NamedTuple):
    """Space-separated. An English keyword matches a whole word, and a Chinese one matches anywhere."""

    core: str
    supporting: str


_KEYWORDS_BY_SIGNAL = {
    "scam_advance_fee": _Keywords(
        "atm barrister bequeath charity compensation deceased diplomat diplomatic dormant inheritance kin loan loans "
        "lottery lucrative million orphanage unclaimed utmost widow 遗产 继承人",
        "bank beneficiaries beneficiary confidential confidentiality consignment deposited foreign foreigner fund "
        "funds greetings investment kindly legitimate mrs nationality occupation overdue partnership passport "
        "proposal sum transaction transfer urgent urgently usd",
    ),
    "scam_extortion": _Keywords(
        "masturbate masturbated masturbating masturbation pegasus porn webcam 色情 摄像头",
        "bitcoin bitcoins btc camera hacked hacker infected litecoin ltc malware recorded relatives spyware trojan "
        "wallet 比特币 黑客 木马",
    ),
    "scam_account_threat": _Keywords(
        "blocked closure deactivate deactivated deactivation disabled expired locked quota restricted restriction "
        "suspend suspended suspension terminated termination 停用 冻结 暂停 禁用 备案 上限 逾期",
        "account avoid failure immediately kyc mailbox password permanently reactivate restore revalidate suspicious "
        "unlock unusual validate verification verify wallet wallets webmail 邮箱 验证 升级 激活 核实 迁移",
    ),
    "scam_prize": _Keywords(
        "airdrop claim congrats congratulations jackpot prize prizes winner 中奖 大奖 彩金 补贴 补助",
        "bonus casino chosen eligible exclusive lucky nft redeem reward rewards selected spins survey token tokens "
        "voucher won 恭喜 幸运 奖金 奖品 领取 领奖 申领 扫码 逾期",
    ),
    "scam_parcel_fee": _Keywords(
        "customs duty postage redeliver redelivery unpaid 关税 滞留 重新派送",
        "courier delivery fee fees hold package parcel pay pending reschedule 包裹 快递 派送 支付",
    ),
    "scam_miracle_cure": _Keywords(
        "bizarre hack melt melts miracle reverses ritual shocking trick weird 秘方 祖传 根治 壮阳",
        "alzheimer arthritis belly blood brain breakthrough cholesterol cure cures dementia diabetes diabetic diet "
        "doctor doctors erectile erection erections fat fungus glp insomnia joint joints lbs libido memory metabolism "
        "nerve neuropathy obesity ozempic pain penis pharma pills pounds prostate remedy sugar tinnitus viagra weight "
        "wrinkles 减肥 降糖 特效 神奇 见效 无副作用",
    ),
}
_KEYWORD_SETS = {
    name: (frozenset(core.encode().split()), frozenset(f"{core} {supporting}".encode().split()))
    for name, (core, supporting) in _KEYWORDS_BY_SIGNAL.items()
}
_ALL_KEYWORDS = frozenset[bytes]().union(*[keywords for _, keywords in _KEYWORD_SETS.values()])
SCAM_SIGNALS = frozenset(_KEYWORDS_BY_SIGNAL)


def detect_scams(subject: str, text: str) -> list[str]:
    """Return the names of the signals whose keywords occur in `subject` and the start of `text`."""
    scanned = f"{subject} {text[:_MAX_SCANNED_LENGTH]}"
    found = _ALL_KEYWORDS.intersection(scanned.encode().translate(WORD_SEPARATOR_TABLE).split())
    if not scanned.isascii():
        found = found.union(map(str.encode, _compile_chinese_pattern().findall(scanned)))
    return [
        name
        for name, (core, keywords) in _KEYWORD_SETS.items()
        if len(found & keywords) >= _MIN_KEYWORD_COUNT and found & core
    ]


@cache
def _compile_chinese_pattern() -> re.Pattern[str]:
    return re.compile("|".join(sorted(keyword.decode() for keyword in _ALL_KEYWORDS if not keyword.isascii())))
