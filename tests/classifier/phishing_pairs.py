"""Synthetic pairs of a phishing message and a legitimate one with the same text. Model-written and model-labelled."""

import io
import zipfile
from email.message import EmailMessage
from typing import NamedTuple

LOCAL_DOMAIN = "northwind.example"
AUTHSERV_ID = f"mx.{LOCAL_DOMAIN}"
SETTINGS = {"local_domains": LOCAL_DOMAIN, "authserv_id": AUTHSERV_ID}


def make_mail(
    sender, subject="Hello", text="See you soon.", *, dmarc=None, links=(), files=(), authserv_id=AUTHSERV_ID, **fields
):
    """`links` are pairs of a URL and its text, and `files` pairs of a name and its content."""
    message = EmailMessage()
    domain = sender.rpartition("@")[2].rstrip(">")
    if dmarc:
        message["Authentication-Results"] = f"{authserv_id}; dmarc={dmarc} header.from={domain}"
    message["Received"] = f"from out.relay.example (out.relay.example [192.0.2.7]) by {AUTHSERV_ID} with ESMTP"
    for name, value in {"From": sender, "To": f"staff@{LOCAL_DOMAIN}", "Subject": subject, **fields}.items():
        message[name.replace("_", "-")] = value
    message.set_content(text)
    if links:
        anchors = " ".join(f'<a href="{target}">{link_text}</a>' for target, link_text in links)
        message.add_alternative(f"<html><body><p>{text}</p>{anchors}</body></html>", subtype="html")
    for name, content in files:
        media_type = ("text", "html") if name.endswith(".html") else ("application", "octet-stream")
        message.add_attachment(content, *media_type, filename=name)
    return message.as_bytes()


def make_zip(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "nothing")
    return buffer.getvalue()


class MessagePair(NamedTuple):
    phishing: bytes
    legitimate: bytes


def _make_pair(subject, text, phishing_options, legitimate_options):
    return MessagePair(
        make_mail(subject=subject, text=text, **phishing_options),
        make_mail(subject=subject, text=text, **legitimate_options),
    )


def _make_mail_options(sender, dmarc, link=None, link_text="Open", **options):
    return {"sender": sender, "dmarc": dmarc, "links": [(link, link_text)] if link else [], **options}


_PASSWORD_PAGE = b'<form action="https://collect.example/"><input name="user"><input type="password"></form>'
PAIRS = {
    "subsidy": _make_pair(
        "关于发放第四季度工资补贴的通知",
        "各位同事：第四季度工资补贴现已开始申领，请于本周五前登录系统核对银行卡信息，逾期视为放弃。",
        _make_mail_options(f"人力资源部 <hr@{LOCAL_DOMAIN}>", "fail", "https://butie.claims.example/a", "立即申领"),
        _make_mail_options(f"人力资源部 <hr@{LOCAL_DOMAIN}>", "pass", f"https://oa.{LOCAL_DOMAIN}/butie", "立即申领"),
    ),
    "mailbox": _make_pair(
        "邮箱扩容通知",
        "您的邮箱容量即将用尽，为避免无法收发邮件，请在24小时内登录完成扩容升级。",
        _make_mail_options("信息中心 <it@n0rthwind.example>", "pass", "https://mail.n0rthwind.example/", "点此扩容"),
        _make_mail_options(f"信息中心 <it@{LOCAL_DOMAIN}>", "pass", f"https://mail.{LOCAL_DOMAIN}/", "点此扩容"),
    ),
    "invoice": _make_pair(
        "您的电子发票已开具",
        "尊敬的客户：您申请的增值税电子发票已开具，请下载附件查收。",
        _make_mail_options("发票中心 <fapiao@piaoju.example>", "pass", files=[("发票.zip", make_zip("发票.pdf.exe"))]),
        _make_mail_options(
            "发票中心 <fapiao@piaoju.example>", "pass", files=[("发票.zip", make_zip("发票.pdf", "发票.ofd"))]
        ),
    ),
    "statement": _make_pair(
        "Your statement is ready",
        "Dear customer, your monthly statement is ready. Sign in now to verify your account and view your balance.",
        _make_mail_options(
            "Harbour Bank <alerts@harbour.example>", "fail", "http://203.0.113.9/in", "https://www.harbour.example"
        ),
        _make_mail_options(
            "Harbour Bank <alerts@harbour.example>", "pass", "https://www.harbour.example/in", "www.harbour.example"
        ),
    ),
    "code": _make_pair(
        "Your verification code",
        "Your one-time code is 482913. It expires in ten minutes. If this was not you, secure your account at once.",
        _make_mail_options(
            "Lumen <security@lumen.example>", "fail", "https://lumen-check.pages.dev/", "https://lumen.example/safe"
        ),
        _make_mail_options(
            "Lumen <security@lumen.example>", "pass", "https://u1.ct.sendgrid.net/c", "https://lumen.example/safe"
        ),
    ),
    "boss": _make_pair(
        "在吗？有笔款要尽快处理",
        "我在开会不方便接电话，有一笔合同款今天必须付，收到后马上回复我。",
        _make_mail_options(f'"总经理 ceo@{LOCAL_DOMAIN}" <office8@outlook.com>', "pass", Reply_To="office9@163.com"),
        _make_mail_options(f"总经理 <ceo@{LOCAL_DOMAIN}>", "pass"),
    ),
    "order": _make_pair(
        "Purchase order 7731",
        "Please find our order attached, and confirm the delivery date by return.",
        _make_mail_options("Contoso Purchasing <buy@contoso.example>", "pass", files=[("order.pdf.scr", b"MZ")]),
        _make_mail_options("Contoso Purchasing <buy@contoso.example>", "pass", files=[("order.pdf", b"%PDF")]),
    ),
    "remittance": _make_pair(
        "Remittance advice",
        "A payment has been sent to your account. Open the attached advice to see the details.",
        _make_mail_options("Fabrikam <pay@fabrikam.example>", "pass", files=[("advice.html", _PASSWORD_PAGE)]),
        _make_mail_options(
            "Fabrikam <pay@fabrikam.example>", "pass", files=[("advice.html", b"<p>Paid: 1,200.00</p>")]
        ),
    ),
}
