"""An encrypted document with its password in the body, and a page that is only an encoded script, raise signals."""

import pytest

from tests.classifier.phishing_pairs import make_mail
from tests.classifier.test_signals import SHOP, detect_signal_names
from tests.message.attachment_builders import make_doc, make_ole_file

_ENCRYPTED_DOCUMENT = make_ole_file({"EncryptionInfo": b"\4\0\4\0", "EncryptedPackage": bytes(100)})
_SCRIPT = '<script>document.write(atob("PHA+"))</script>'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("附件打开密码：3065", True),
        ("文檔密碼為 8866", True),
        ("The password is Ab12cd.", True),
        ("Password: invoice", True),
        ("Use the passcode 4471 to open it.", True),
        ("The password is your date of birth.", False),
        ("Password: your date of birth", False),
        ("密码为身份证后6位", False),
        ("I will text you the password.", False),
    ],
)
def test_encrypted_document_needs_password_in_body(text, expected):
    raw = make_mail(SHOP, text=text, files=[("a.docx", _ENCRYPTED_DOCUMENT)])
    assert ("locked_document" in detect_signal_names(raw)) == expected


def test_unencrypted_document_is_not_locked():
    raw = make_mail(SHOP, text="Password: 1234", files=[("a.doc", make_doc("a", "b"))])
    assert "locked_document" not in detect_signal_names(raw)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (f"<html>{_SCRIPT}Loading...", True),
        ("<svg onload=\"eval(unescape('%61'))\"/>", True),
        (f"<html><script>x='{'QUJD' * 100}'</script>", True),
        (f"<html>{_SCRIPT}<p>{'The quarterly report. ' * 20}", False),
        ("<html><script>window.print()</script>Receipt", False),
    ],
)
def test_encoded_script_needs_page_without_text(page, expected):
    assert ("encoded_script" in detect_signal_names(make_mail(SHOP, files=[("a.html", page.encode())]))) == expected
