"""Detects a well-known brand in the display name of a sender that is not that brand. Never raises."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import NamedTuple

from mailfilter.text.folding import fold_text

# Brands whose accounts, payments or deliveries phishing imitates. Most store chains are left out, since their regional
# branches advertise from agencies' domains.
# One brand per `;`: its names, `=`, and the first labels of its registrable domains. Without `=`, the label is the
# first name without spaces. A name that starts with `?` is also an ordinary word or a person's name.
_BRANDS = """
    paypal; venmo; ?cash app = cash square; western union; mastercard; ?visa;
    american express, amex = americanexpress aexp amex; bank of america = bankofamerica bofa; wells fargo;
    chase bank, jpmorgan = chase jpmorgan; citibank = citi citibank; capital one; hsbc, 汇丰银行; barclays;
    lloyds bank; natwest; santander; bbva; revolut; sparkasse; volksbank; commerzbank; postbank;
    deutsche bank = db deutsche-bank; rabobank; bradesco; itau; banco do brasil = bb; mercado pago;
    mercado livre, mercado libre = mercadolivre mercadolibre; livelo; coinbase; binance; metamask; trust wallet;
    trezor; opensea; docusign; dropbox; wetransfer; adobe;
    microsoft, office 365, onedrive, sharepoint, 微软 = microsoft office365 onedrive sharepoint;
    google, gmail, 谷歌 = google youtube; icloud, itunes, apple id, apple pay, ?apple = apple icloud itunes;
    facebook = facebook facebookmail meta; instagram = instagram facebookmail; whatsapp; linkedin, 领英; tiktok;
    netflix; spotify; disney plus = disney disneyplus; hulu; siriusxm; mcafee;
    ?norton, norton 360, norton antivirus, lifelock = norton nortonlifelock lifelock; geek squad = geeksquad bestbuy;
    ?amazon, amazon prime, prime video, 亚马逊, アマゾン = amazon primevideo; ebay; walmart; costco; home depot;
    walgreens; aliexpress; temu; airbnb; booking.com = booking;
    marriott; t-mobile; verizon; xfinity = xfinity comcast; vodafone; dhl; fedex; ?ups; usps; dpd; evri; royal mail;
    canada post; australia post = auspost; deutsche post = deutschepost dhl; postnl; correios; chronopost;
    hmrc = hmrc tax; internal revenue service = irs; 支付宝, alipay = alipay; 淘宝, 天猫, taobao = taobao tmall;
    阿里巴巴, 阿里云, alibaba = alibaba alibaba-inc alibabacloud aliyun 1688; 京东商城, ?京东 = jd; 拼多多 = pinduoduo;
    美团 = meituan; 携程 = ctrip trip; 抖音 = douyin bytedance;
    腾讯, 微信支付, 微信团队, qq邮箱, wechat = tencent qq wechat tenpay; 网易 = netease 163 126;
    顺丰速运, 顺丰快递, ?顺丰, sf express = sf-express; 中国邮政 = chinapost ems; 中华邮政 = post;
    铁路12306, 中国铁路 = 12306 rails; 中国移动 = 10086 chinamobile 139; 中国联通 = 10010 chinaunicom wo;
    中国电信 = 189 chinatelecom; 中国银联, unionpay = unionpay 95516; 工商银行, icbc = icbc; 建设银行 = ccb;
    农业银行 = abchina; 中国银行 = boc bankofchina bochk; 招商银行 = cmbchina; 交通银行 = bankcomm bocomcc;
    邮储银行 = psbc; 中信银行 = citicbank citiccard; 浦发银行 = spdb spdbccc; 民生银行 = cmbc; 平安银行 = pingan;
    国家税务总局, 电子税务局 = chinatax; 人力资源和社会保障部, 人社部 = mohrss;
    楽天カード, 楽天市場, rakuten = rakuten rakuten-card; 三井住友カード, 三井住友銀行, smbc = smbc smbc-card vpass;
    ヤマト運輸 = kuronekoyamato; 佐川急便 = sagawa-exp; 日本郵便 = japanpost; メルカリ, mercari = mercari
"""
# What a brand's own departments add to its name.
_DEPARTMENT_WORDS = re.compile(
    r"\b(?:accounts?|alerts?|billing|care|cent(?:er|re)|co|com|customers?|delivery|department|express|help|inc|info|"
    r"no ?reply|notices?|notifications?|official|online|orders?|payments?|rewards?|security|services?|shipping|store|"
    r"support|team|the|tracking|updates?)\b|客户|客服|服务|中心|官方|安全|通知|团队|账户|帐户"
)


class Brand(NamedTuple):
    """`labels` are the first labels of the brand's registrable domains, as `amazon` is of amazon.co.jp."""

    labels: tuple[str, ...]
    is_ambiguous: bool


class BrandMention(NamedTuple):
    """`is_whole_name` is true if the display name has only department words besides the brand."""

    labels: tuple[str, ...]
    is_whole_name: bool


@lru_cache(maxsize=4096)
def find_brand(display_name: str) -> BrandMention | None:
    name = _normalize_name(display_name)
    brands, pattern = _load_brands(name.isascii())
    if not (match := pattern.search(name)):
        return None
    brand = brands[match[0].replace(" ", "")]
    is_whole_name = not _DEPARTMENT_WORDS.sub("", pattern.sub("", name)).strip()
    return BrandMention(brand.labels, is_whole_name) if is_whole_name or not brand.is_ambiguous else None


def _normalize_name(name: str) -> str:
    """Return the folded words of `name`, without accents, separated by single spaces."""
    if not name.isascii():
        name = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", fold_text(name)))
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


@cache
def _load_brands(is_ascii: bool) -> tuple[dict[str, Brand], re.Pattern[str]]:
    """Return the brands by normalized name without spaces, and a pattern that matches any of the names.

    If `is_ascii`, the other names are left out, since folding them loads the Chinese converter.
    """
    brands, alternatives = {}, []
    for entry in _BRANDS.split(";"):
        names, _, labels = entry.partition("=")
        own_labels = tuple(labels.split()) or (re.sub(r"[\s?]", "", names.split(",")[0]),)
        for written in filter(str.isascii, names.split(",")) if is_ascii else names.split(","):
            name = _normalize_name(written)
            brands[name.replace(" ", "")] = Brand(own_labels, "?" in written)
            alternatives.append(name)
    alternatives.sort(key=len, reverse=True)
    return brands, re.compile(f"(?<![a-z])(?:{'|'.join(alternatives).replace(' ', ' ?')})(?![a-z])")
