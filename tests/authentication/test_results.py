import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter.authentication.results import AuthenticationResult, evaluate_authentication
from mailfilter.config.loading import load_settings

RECEIVED = "Received: from out.example (out.example [203.0.113.9]) by mx.test with ESMTP\n"
LIST = "List-Id: <users.lists.example>\n"


def evaluate_results(results, from_address="a@shop.example", server="mx.test;", below=False, extra_fields=""):
    field = f"Authentication-Results: {server} {results}\n"
    raw = f"{RECEIVED + field if below else field + RECEIVED}{extra_fields}From: {from_address}\n\nbody\n"
    return evaluate_authentication(raw.encode(), None, load_settings(flags={"authserv_id": "mx.test"}))


@pytest.mark.parametrize(
    ("signer", "from_address", "domain"),
    [
        ("shop.example", "a@shop.example", "shop.example"),
        ("shop.com.cn", "A <a@News.Shop.com.cn>", "shop.com.cn"),
        ("xn--fsqu00a.cn", "a@例子.cn", "例子.cn"),
        ("com.cn", "a@shop.com.cn", ""),
        ("github.io", "a@someone.github.io", ""),
        ("amazonaws.com", "a@bucket.s3.amazonaws.com", ""),
        ("news.shop.example", "a@shop.example", ""),
        ("shop.example", "a@shop.example, b@shop.example", ""),
        ("shop.example", "a@shop.example\nFrom: The Boss", ""),
        ("", "nobody", ""),
    ],
)
def test_signature_authenticates_subdomains_within_registrable_domain(signer, from_address, domain):
    assert evaluate_results(f"dkim=pass header.d={signer}", from_address) == AuthenticationResult(domain)


@pytest.mark.parametrize(
    ("results", "extra_fields", "failed"),
    [
        ("dmarc=fail header.from=shop.example", "", True),
        ("spf=pass smtp.mailfrom=shop.example; dkim=pass header.d=shop.example; dmarc=fail", "", True),
        ("spf=fail smtp.mailfrom=a@shop.example", "", True),
        ("spf=fail smtp.mailfrom=a@shop.example; dkim=pass header.d=shop.example", "", False),
        ("spf=fail smtp.mailfrom=a@forwarder.example", "", False),
        ("spf=softfail smtp.mailfrom=a@shop.example; dkim=fail header.d=shop.example; dmarc=none", "", False),
        ("spf=pass smtp.mailfrom=lists.example; dkim=fail header.d=shop.example; dmarc=fail", LIST, False),
        ("spf=fail smtp.mailfrom=shop.example; dkim=none; dmarc=fail", LIST, True),
        ("none", "", False),
    ],
)
def test_failure_is_accepted_from_any_field(results, extra_fields, failed):
    for below in (False, True):
        assert evaluate_results(results, extra_fields=extra_fields, below=below)[1:3] == (failed, failed)
    for server in ("other.example;", ""):
        assert evaluate_results(results, extra_fields=extra_fields, server=server) == AuthenticationResult(
            failed=failed, dmarc_failed_via_list=extra_fields == LIST and not failed
        )


def test_only_trusted_pass_overrides_failure():
    passed, failed = "dmarc=pass header.from=shop.example", "Authentication-Results: other.example; dmarc=fail\n"
    assert evaluate_results(passed, extra_fields=failed) == AuthenticationResult("shop.example")
    assert evaluate_results(passed, extra_fields=failed, below=True) == AuthenticationResult(
        failed=True, has_untrusted_pass=True
    )


@given(
    st.lists(st.sampled_from([*' ()"\\;=@.\0é', "\n ", "mx.test", "dkim=pass", "header.d=", "spf=fail"])).map("".join)
)
def test_results_below_received_field_never_authenticate(text):
    assert not evaluate_results(f"{text}; dkim=pass header.d=shop.example", below=True).authenticated_domain


@pytest.mark.parametrize(
    ("result", "server", "below", "failed"),
    [
        ("arc=pass", "mx.test;", False, False),
        ("compauth=pass reason=130", "", False, False),
        ("arc=fail", "mx.test;", False, True),
        ("arc=pass", "mx.test;", True, True),
        ("compauth=pass reason=130", "", True, True),
        ("arc=pass", "other.example;", False, True),
    ],
)
def test_trusted_forwarding_result_cancels_failure_without_credit(result, server, below, failed):
    evaluated = evaluate_results(f"dmarc=fail header.from=shop.example; {result}", server=server, below=below)
    assert (evaluated.failed, evaluated.authenticated_domain) == (failed, "")
