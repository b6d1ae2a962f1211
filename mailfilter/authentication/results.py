"""Evaluates the SPF, DKIM and DMARC results in a message's Authentication-Results fields. Pure, and never raises.

`pass` is accepted only from trusted fields that match `authserv_id`. `fail` is accepted from any field, since a forged
failure harms only the forger. A message without results is neither authenticated nor failed.
"""

import re
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.message.address import decode_envelope_address, decode_idna, get_domain, normalize_domain
from mailfilter.message.envelope import Envelope, Verification
from mailfilter.message.headers import trace
from mailfilter.message.headers.parsing import get_field_values
from mailfilter.message.headers.tagging import find_header_end
from mailfilter.text.domains import get_registrable_domain

_FIELD_NAME = b"authentication-results"
_OWN_TESTS_PATTERN = re.compile(rb"tests=MAILFILTER_([\w,\s]*+)")


class AuthenticationResult(NamedTuple):
    """`authenticated_domain` is the From domain, or a parent of it, that passed DKIM or DMARC. Otherwise it is "".

    `failed` means that some server reports a failure for the From domain, and `failed_by_trusted_server` that
    `authserv_id` does. `envelope_sender_passed` is an SPF pass for the envelope sender. `has_untrusted_pass` means that
    a pass from `authserv_id` was ignored, because it is in a position where the sender could have written it.
    `dmarc_failed_via_list` means that a reported DMARC failure is not in `failed` only because of a list's fields.
    """

    authenticated_domain: str = ""
    failed: bool = False
    failed_by_trusted_server: bool = False
    envelope_sender_passed: bool = False
    has_untrusted_pass: bool = False
    dmarc_failed_via_list: bool = False


UNAUTHENTICATED = AuthenticationResult()


def evaluate_authentication(raw: bytes, envelope: Envelope | None, settings: Settings) -> AuthenticationResult:
    """Combine the fields of `raw` with `envelope.verification`. A pass from either cancels the other's failure."""
    reported = _evaluate_fields(raw, envelope, settings)
    if not (verification := envelope and envelope.verification):
        return reported
    from_addresses = trace.parse_from_addresses(raw) if verification.passed else []
    domain = reported.authenticated_domain or (_extract_domain(from_addresses[0]) if len(from_addresses) == 1 else "")
    return reported._replace(
        authenticated_domain=domain,
        failed=not domain and (reported.failed or verification.failed or verification.failed_via_list),
        failed_by_trusted_server=not domain and (reported.failed_by_trusted_server or verification.failed),
        envelope_sender_passed=reported.envelope_sender_passed or verification.envelope_sender_passed,
        dmarc_failed_via_list=not domain and reported.dmarc_failed_via_list,
    )


def evaluate_own_results(raw: bytes, results: list[trace.MethodResult], claimed_domains: list[str]) -> Verification:
    """Evaluate the `results` of mailfilter's own verifier. `claimed_domains` can fail, but only a parsed one can pass.

    Any sender can add a list's fields, so they reduce a DMARC failure to `failed_via_list` and do not cancel it.
    """
    from_domains = [_extract_domain(address) for address in trace.parse_from_addresses(raw)]
    if len(from_domains) == 1 and _find_authenticated_domain(results, from_domains[0]):
        return Verification(passed=True)
    failures = _find_failures(results, list(map(decode_idna, claimed_domains)))
    if failures and _is_forwarded_by_list(raw, results):
        return Verification(failed_via_list=failures[0].method == "dmarc")
    return Verification(failed=bool(failures))


def _evaluate_fields(raw: bytes, envelope: Envelope | None, settings: Settings) -> AuthenticationResult:
    """Evaluate the fields of `raw`. If `envelope` is None, assume that the top Received field is the local server's."""
    top = raw[: trace.MAX_TRACE_SIZE]
    header = top[: find_header_end(top)].lower()
    if _FIELD_NAME not in header or not (settings.authserv_id or b"fail" in header):
        return UNAUTHENTICATED
    authserv_id = settings.authserv_id.lower() or None
    results_by_value = {
        value: trace.parse_authentication_results(value)
        for name, value in trace.iter_fields(raw)
        if name == _FIELD_NAME
    }
    results = [result for field in results_by_value.values() for result in field]
    trusted_results = [
        result
        for value in _select_trusted_values(raw, list(results_by_value), envelope, settings)
        for result in results_by_value[value]
        if result.authserv_id == authserv_id
    ]
    from_domains = [_extract_domain(from_domain) for from_domain in trace.parse_from_addresses(raw)]
    # With several From addresses a mail client may display any of them, so none is authenticated.
    domain = _find_authenticated_domain(trusted_results, from_domains[0]) if len(from_domains) == 1 else ""
    passed = _read_recorded_auth_pass(raw) if authserv_id and envelope and envelope.delivered else None
    if passed is not None and len(from_domains) == 1:
        # The tag alone is insufficient: on a copy that was never filtered, the sender may have forged it.
        domain = _find_authenticated_domain(
            [result for result in results if passed and result.authserv_id == authserv_id], from_domains[0]
        )
    sender = _extract_domain(decode_envelope_address(envelope.sender)) if envelope else ""
    failures = [] if domain else _find_failures(results, from_domains)
    if failures and _is_failure_overridden(raw, trusted_results, envelope, settings):
        failures = []
    if failures and _is_forwarded_by_list(raw, results):
        dmarc_failed_via_list, failures = failures[0].method == "dmarc", []
    else:
        dmarc_failed_via_list = False
    return AuthenticationResult(
        domain,
        failed=bool(failures),
        failed_by_trusted_server=any(failure.authserv_id == authserv_id for failure in failures),
        envelope_sender_passed=bool(_find_passing_domain(trusted_results, ("spf",), sender)),
        has_untrusted_pass=any(
            result.authserv_id == authserv_id and result.outcome == "pass"
            for result in set(results) - set(trusted_results)
        ),
        dmarc_failed_via_list=dmarc_failed_via_list,
    )


def _read_recorded_auth_pass(raw: bytes) -> bool | None:
    """Return whether mailfilter's tag on `raw` records an authentication pass, or None if there is no tag.

    Later hops move the trusted results to an untrusted position, but training must see the same result as delivery did.
    Otherwise a preference learned for authenticated mail would be stored for unauthenticated mail, or the reverse.
    """
    status = b"".join(get_field_values(raw, b"x-spam-status")[:1])[: trace.MAX_VALUE_LENGTH]
    tests = _OWN_TESTS_PATTERN.search(status)
    if not tests:
        return None
    # The tag of a released copy lists no signals, so only the results decide.
    return b"AUTH_PASSED" in tests[1] or any(
        b"reason=released" in value for value in get_field_values(raw, b"x-mailfilter")
    )


def _select_trusted_values(
    raw: bytes, values: list[bytes], envelope: Envelope | None, settings: Settings
) -> list[bytes]:
    """Return those of `values` whose position or settings show that the sender did not write them."""
    if not settings.authserv_id:
        return []
    if envelope and not envelope.has_received_field:
        return values if settings.trust_results or settings.milter_trusts_results else []
    return (
        values
        if settings.trust_results
        else [value for name, value in trace.get_top_fields(raw) if name == _FIELD_NAME]
    )


def _find_authenticated_domain(trusted_results: list[trace.MethodResult], from_domain: str) -> str:
    # Under strict alignment, DMARC fails even with a valid signature of the parent domain.
    if any(result.method == "dmarc" and result.outcome == "fail" for result in trusted_results):
        return ""
    return _find_passing_domain(trusted_results, ("dmarc", "dkim"), from_domain)


def _find_passing_domain(results: list[trace.MethodResult], methods: tuple[str, ...], domain: str) -> str:
    """Return the shortest domain that passed one of `methods` and is aligned with `domain`, or ""."""
    passed = (decode_idna(result.domain) for result in results if result.method in methods and result.outcome == "pass")
    return min((result for result in passed if _is_aligned(result, domain)), key=len, default="")


def _is_aligned(parent: str, domain: str) -> bool:
    """Return whether `parent` is `domain` or an ancestor of it within the same registrable domain."""
    if parent == domain or not domain.endswith("." + parent):
        return parent == domain != ""
    return get_registrable_domain(parent) == get_registrable_domain(domain) != ""


def _find_failures(results: list[trace.MethodResult], from_domains: list[str]) -> list[trace.MethodResult]:
    """Return the DMARC failures or, if DMARC was not evaluated, the SPF failures of the From domain.

    An invalid signature is the same as none (RFC 6376, 6.1). Forwarding breaks SPF, so a valid signature overrides it.
    """
    failed = [result for result in results if result.outcome == "fail"]
    dmarc_failures = [result for result in failed if result.method == "dmarc"]
    if dmarc_failures or not from_domains or _find_passing_domain(results, ("dmarc", "dkim"), from_domains[0]):
        return dmarc_failures
    return [
        result
        for result in failed
        if result.method == "spf" and _is_aligned(from_domains[0], decode_idna(result.domain))
    ]


def _is_failure_overridden(
    raw: bytes, trusted_results: list[trace.MethodResult], envelope: Envelope | None, settings: Settings
) -> bool:
    """Return whether the receiving server reports `arc=pass` or Microsoft's `compauth=pass`.

    Forwarding makes legitimate mail fail, and these results say that the server accepted it regardless. They identify
    no sender. Microsoft 365 writes no authserv-id, so a field without one counts if its position is trusted.
    """
    top_fields = trace.get_top_fields(raw) if not envelope or envelope.has_received_field else []
    top_results = [
        result
        for name, value in top_fields
        if name == _FIELD_NAME
        for result in trace.parse_authentication_results(value)
        if not (settings.authserv_id and result.authserv_id)
    ]
    return any(
        result.method in ("arc", "compauth") and result.outcome == "pass" for result in trusted_results + top_results
    )


def _is_forwarded_by_list(raw: bytes, results: list[trace.MethodResult]) -> bool:
    """Detect failures caused by a mailing list. A list uses its own envelope, so it passes SPF, DKIM or ARC."""
    outcomes = {(result.method, result.outcome) for result in results}
    if not any(outcome == "fail" for _, outcome in outcomes):
        return False
    is_unauthorized = outcomes & {("spf", "fail"), ("spf", "softfail")} and not outcomes & {
        ("dkim", "pass"),
        ("arc", "pass"),
    }
    return not is_unauthorized and bool(get_field_values(raw, b"list-id") or get_field_values(raw, b"list-post"))


def _extract_domain(address: str) -> str:
    return normalize_domain(get_domain(address))
