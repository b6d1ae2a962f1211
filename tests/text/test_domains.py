"""Registrable domains and public suffixes."""

import pytest

from mailfilter.text.domains import get_registrable_domain, has_private_suffix


@pytest.mark.parametrize(
    ("host", "domain", "is_private"),
    [
        ("Mail.Example.COM.", "example.com", False),
        ("a.b.example.com.cn", "example.com.cn", False),
        ("mx.office.example", "office.example", False),
        ("www.anyone.github.io", "anyone.github.io", True),
        ("www.例子.公司.cn", "例子.公司.cn", False),
        ("www.xn--fsqu00a.xn--55qx5d.cn", "xn--fsqu00a.xn--55qx5d.cn", False),
        ("xn--\xe9.com", "xn--\xe9.com", False),
        ("co.uk", "", False),
        ("localhost", "", False),
        ("", "", False),
    ],
)
def test_host_is_split_by_public_suffix_list(host, domain, is_private):
    assert (get_registrable_domain(host), has_private_suffix(host)) == (domain, is_private)


@pytest.mark.parametrize("host", ["192.0.2.7", "[192.0.2.7]", "[2001:db8::1]", "a..com", "a." * 200 + "com"])
def test_invalid_host_name_has_no_registrable_domain(host):
    assert get_registrable_domain(host) == ""
