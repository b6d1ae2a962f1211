"""Fixtures that tests of several packages share. `tests/conftest.py` registers them."""

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.engine import Filter
from tests.support.daemon import GTUBE, Daemon, to_crlf
from tests.support.mail import make_message, make_sample, train_on_samples
from tests.support.next_hop import NextHop


@pytest.fixture
def hop():
    with NextHop() as hop:
        yield hop


@pytest.fixture
def proxy(hop):
    with Daemon("--relay", hop.address, protocols="smtp lmtp") as daemon:
        yield daemon


@pytest.fixture
def ham():
    return to_crlf(make_message("see you\n.at noon\n..\n.", headers="Message-ID: <ham@example.org>\n"))


@pytest.fixture
def spam():
    return to_crlf(make_message(GTUBE, headers="Message-ID: <spam@example.org>\n"))


@pytest.fixture
def trained_home(home):
    train_on_samples(home.parent)
    assert Filter(home).check(make_sample(999, spam=True)).verdict == "spam"


@pytest.fixture
def site_filter(trained_filter, home):
    """A trained Filter with `local_domains` and `authserv_id` configured."""
    (home / "config.toml").write_text('local_domains = ["example.net"]\nauthserv_id = "mx.example.net"')
    return Filter()


@pytest.fixture
def settings(database_setting):
    return load_settings()
