"""The DNS data of the verification tests, and signed mail that matches it."""

import hashlib
import subprocess
from base64 import b64encode
from functools import cache

import dkim
import nacl.signing

from tests.support.commands import require_program

AUTHORIZED_CLIENT, OTHER_CLIENT, LISTED_CLIENT = "192.0.2.10", "198.51.100.20", "203.0.113.9"
ACCESS_KEY = "k3y0123456789abcdefghijklm"
BLOCKLISTS = {
    "ip.test": ("ip4set", f"127.0.0.2\n{LISTED_CLIENT}\n10.0.0.0/8"),
    "ip6.test": ("ip6trie", "2001:db8:bad::/48"),
    f"{ACCESS_KEY}.keyed.test": ("ip4set", LISTED_CLIENT),
    "all.test": ("ip4trie", "0.0.0.0/1\n128.0.0.0/1"),
    "refusing.test": ("ip4trie", ":127.255.255.254:\n0.0.0.0/1\n128.0.0.0/1"),
    "throttled.test": ("ip4set", f"127.0.0.2\n:127.255.255.255:\n{LISTED_CLIENT}"),
    "domain.test": ("dnset", "test\nlisted.example\nxn--fsq.example\ngoogle.com\nsite.example"),
}
ED25519_KEY = nacl.signing.SigningKey(bytes(range(32)))


@cache
def generate_rsa_key():
    """Return a private key in PEM format, and its DNS record."""
    openssl = require_program("openssl")
    private_key = subprocess.run([openssl, "genrsa", "2048"], capture_output=True, check=True).stdout
    public_key = subprocess.run([openssl, "rsa", "-pubout"], input=private_key, capture_output=True, check=True).stdout
    return private_key, "v=DKIM1; p=" + "".join(public_key.decode().splitlines()[1:-1])


def build_txt_records():
    spf_record = f"v=spf1 ip4:{AUTHORIZED_CLIENT} -all"
    records = {
        "vendor.example": "v=spf1 include:_spf.vendor.example -all",
        "_spf.vendor.example": spf_record,
        "_dmarc.vendor.example": "v=DMARC1; p=reject",
        "site.example": spf_record,
        "_dmarc.site.example": "v=DMARC1; p=quarantine; sp=none",
        "_dmarc.strict.example": "v=DMARC1; p=reject; adkim=s",
        "_dmarc.monitored.example": "v=DMARC1; p=none",
        "spf-only.example": spf_record,
        "relay.example": f"v=spf1 ip4:{OTHER_CLIENT} -all",
        "revoked._domainkey.vendor.example": "v=DKIM1; p=",
        "ed._domainkey.vendor.example": f"v=DKIM1; k=ed25519; p={b64encode(bytes(ED25519_KEY.verify_key)).decode()}",
    }
    signers = "vendor mail.vendor site mail.strict spf-only unpublished relay other"
    return records | {f"rsa._domainkey.{name}.example": generate_rsa_key()[1] for name in signers.split()}


def make_mail(domain="vendor.example", body="The invoice is attached.", headers=""):
    return f"{headers}From: billing@{domain}\nTo: b@site.example\nSubject: Invoice\n\n{body}\n".encode()


def sign_mail(raw, domain="vendor.example", selector="rsa", **options):
    key = generate_rsa_key()[0]
    if selector == "ed":
        key, options["signature_algorithm"] = b64encode(bytes(ED25519_KEY)), b"ed25519-sha256"
    return dkim.sign(raw, selector.encode(), domain.encode(), key, linesep=b"\n", **options) + raw


def add_arc_set(raw, domain, results, instance=1):
    """Prepend an ARC set in which `domain` records `results`. `raw` has `instance - 1` sets."""
    sealer, key = dkim.DKIM(raw), dkim.parse_pem_private_key(generate_rsa_key()[0])
    sealer.hasher = hashlib.sha256
    policy = dkim.CanonicalizationPolicy.from_c_value(b"relaxed/relaxed")
    body_hash = b64encode(hashlib.sha256(policy.canonicalize_body(sealer.body)).digest())
    common_tags = [(b"i", b"%d" % instance), (b"a", b"rsa-sha256"), (b"d", domain.encode()), (b"s", b"rsa")]
    message_tags = [*common_tags, (b"c", b"relaxed/relaxed"), (b"h", b"from:subject"), (b"bh", body_hash), (b"b", b"")]
    names = [b"arc-authentication-results", b"arc-message-signature", b"arc-seal"]
    fields = [(names[0], f" i={instance}; {domain}; {results}\r\n".encode())]
    fields.insert(0, (names[1], b" " + sealer.gen_header(message_tags, [b"from", b"subject"], policy, names[1], key)))
    sealer.headers = fields + sealer.headers
    seal_tags = [*common_tags, (b"cv", b"pass" if instance > 1 else b"none"), (b"b", b"")]
    fields.insert(0, (names[2], b" " + sealer.gen_header(seal_tags, (names * instance)[:-1], policy, names[2], key)))
    return b"".join(name + b":" + value for name, value in fields).replace(b"\r\n", b"\n") + raw
