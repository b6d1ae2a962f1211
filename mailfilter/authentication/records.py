"""Records a message's verification at delivery, and finds that record for a stored copy. Never raises.

A record is keyed by the message's content, and nothing in a header refers to it, so a sender cannot forge one.
"""

from mailfilter.config.settings import Settings
from mailfilter.message.envelope import Envelope, Verification
from mailfilter.message.parsing import MessageParser
from mailfilter.store import verification_records

# The stored bits, from the lowest. The order must not change. The key does not cover the envelope sender, so
# `envelope_sender_passed` is not stored.
_FLAG_NAMES = ("passed", "failed", "failed_via_list", "ip_listed", "domain_listed")


def compute_record_key(message: MessageParser) -> bytes:
    """Hash the fingerprint and the first signature added, so that a copy without that signature has its own record."""
    from hashlib import sha256

    signature = b"".join(b"".join(message.header.get_all(b"dkim-signature")[-1:]).split())
    return sha256(message.compute_fingerprint() + signature).digest()[: verification_records.KEY_SIZE]


def record_verification(key: bytes, verification: Verification, settings: Settings) -> None:
    """Add `verification` to the record of `key`. A later hop that knows less, such as `sort`, removes nothing."""
    flags = sum(getattr(verification, name) << index for index, name in enumerate(_FLAG_NAMES))
    verification_records.add_flags(settings, key, flags)


def add_recorded_verification(
    raw: bytes, envelope: Envelope, settings: Settings, message: MessageParser | None = None
) -> Envelope:
    """Return `envelope` with the verification recorded for `raw`, if any. `message` saves parsing `raw` again."""
    if not verification_records.has_records(settings.home):
        return envelope
    key = compute_record_key(message or MessageParser(raw, settings.subject_prefix))
    if (flags := verification_records.read_flags(settings.home, key)) is None:
        return envelope
    values = {name: bool(flags >> index & 1) for index, name in enumerate(_FLAG_NAMES)}
    if values["passed"] and (values["failed"] or values["failed_via_list"]):  # `raw` may be either copy
        values |= {"passed": False, "failed": False, "failed_via_list": False}
    names = [name for name, value in values.items() if value] or ["none"]
    return envelope._replace(verification=Verification(**values, summary=f"recorded={','.join(names)}"))
