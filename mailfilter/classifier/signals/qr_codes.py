"""Recognizes the QR codes that ordinary signatures and invoices carry. Never raises."""

import re

from mailfilter.message.html.links import Anchor

# Chat contacts, payments and China's tax invoices. The pattern is compiled on first use.
_ROUTINE_TARGET_PATTERN = (
    r"(?i)https?://(?:(?:(?:work|mp|payapp)\.)?weixin\.qq\.com|(?:qm|qun)\.qq\.com|u\.wechat\.com"
    r"|wx\.tenpay\.com|qr\.(?:alipay|95516|dingtalk)\.com|(?:wa|line|paypal)\.me|lin\.ee"
    r"|(?:[a-z0-9-]++\.)+?chinatax\.gov\.cn)(?::\d++)?(?:[/?#]|$)"
)


def is_routine_qr_link(link: Anchor) -> bool:
    return link.origin == "qr_code" and bool(re.match(_ROUTINE_TARGET_PATTERN, link.target))
