"""The normal forms of an address. User names and hashes are stored in these forms."""

import pytest

from mailfilter.message.address import fold_address, normalize_address, split_address
from mailfilter.store.search import fold_search_address


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        (" <Li+News@Example.ORG.> ", "li@example.org"),
        (b'@a.example,@b.example:"Li"@example.org', "li@example.org"),
        ("li@xn--fiqs8s.example", "li@中国.example"),
        ("+li@example.org", "+li@example.org"),
        ("@example.org", "@example.org"),
        ("Li+News\0", "li+news"),
        (b"\xff@example.org", "\ufffd@example.org"),
        ("\udcff@example.org", "?@example.org"),
        ("<>", ""),
    ],
)
def test_normalize_address_returns_canonical_form(address, expected):
    assert normalize_address(address) == expected


@pytest.mark.parametrize(("address", "expected"), [("a@b@c", ("a@b", "c")), ("li", ("li", "")), ("@c", ("", "c"))])
def test_split_address_splits_at_last_at_sign(address, expected):
    assert split_address(address) == expected


@pytest.mark.parametrize("address", [" <Li+News@Example.ORG.> ", "<<É@example.org>>", '"Li"', "<>"])
def test_fold_address_matches_store_recipient_key(address):
    assert fold_address(address) == fold_search_address(address.encode())
