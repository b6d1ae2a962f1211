"""Cross-checks DKIM with OpenDKIM in its test mode, in which it reads public keys from a file and not from DNS."""

import re
import subprocess
from base64 import b64encode

import pytest

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from mailfilter.engine import build_received_envelope
from tests.authentication.zones import ED25519_KEY, build_txt_records, generate_rsa_key, make_mail
from tests.support.commands import require_program
from tests.support.daemon import to_crlf

# The PKCS #8 encoding of an Ed25519 key is this prefix and the seed (RFC 8410, 7).
ED25519_DER_PREFIX = bytes.fromhex("302e020100300506032b657004220420")
BODY = "你好  two \t spaces \n.\n\n\n"
EDITS = [
    (b"", b""),
    (b"two \t spaces \r\n", b"two spaces\r\n"),
    (b"Subject: Invoice", b"subject:  Invoice "),
    (b".\r\n\r\n\r\n", b".\r\n"),
    (b"spaces", b"tabs"),
    (b"Subject: Invoice", b"Subject: Overdue"),
]


def run_opendkim_once(directory, config, raw):
    keys = "".join(f"{name} {text}\n" for name, text in build_txt_records().items() if "_domainkey" in name)
    (directory / "keys").write_text(keys)
    (directory / "opendkim.conf").write_text(f"TestPublicKeys {directory}/keys\nRequireSafeKeys no\n{config}")
    (directory / "message").write_bytes(raw)
    command = [require_program("opendkim"), "-x", directory / "opendkim.conf", "-t", directory / "message", "-v", "-v"]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout


# OpenDKIM 2.11 rejects its own Ed25519 signature with simple header canonicalization, so that case is omitted.
@pytest.mark.parametrize(
    ("selector", "algorithm", "canonicalization"),
    [
        *(("rsa", "rsa-sha256", name) for name in ("simple/simple", "relaxed/relaxed", "relaxed/simple")),
        *(("ed", "ed25519-sha256", name) for name in ("relaxed/relaxed", "relaxed/simple")),
    ],
)
def test_results_match_opendkim(dns_address, tmp_path, selector, algorithm, canonicalization):
    ed25519_der = b64encode(ED25519_DER_PREFIX + bytes(ED25519_KEY))
    ed25519_pem = b"-----BEGIN PRIVATE KEY-----\n%s\n-----END PRIVATE KEY-----\n" % ed25519_der
    (tmp_path / "key.pem").write_bytes(generate_rsa_key()[0] if selector == "rsa" else ed25519_pem)
    config = f"Mode s\nDomain vendor.example\nSelector {selector}\nKeyFile {tmp_path}/key.pem\n"
    config += f"SignatureAlgorithm {algorithm}\nCanonicalization {canonicalization}\n"
    raw = to_crlf(make_mail(body=BODY))
    value = re.search(rb"hname='DKIM-Signature' hvalue='([^']*)'", run_opendkim_once(tmp_path, config, raw))[1]
    signed = to_crlf(b"DKIM-Signature: " + value + b"\n") + raw
    copies = [signed.replace(old, new) for old, new in EDITS]
    expected = [b"dkim=pass" in run_opendkim_once(tmp_path, "Mode v\n", copy) for copy in copies]
    assert expected[0] and not expected[-1]
    engine = Filter(settings=load_settings(flags={"dns_resolver": dns_address}))
    for newline in (b"\r\n", b"\n"):
        messages = [(copy.replace(b"\r\n", newline), build_received_envelope("", [])) for copy in copies]
        assert [envelope.verification.passed for _, envelope in engine.verify(messages)] == expected
