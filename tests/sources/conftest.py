import os
from contextlib import ExitStack

import pytest

from mailfilter.app import sort_schedule
from mailfilter.concurrency import pool
from tests.sources.mail_clients import ImapMailClient, MaildirMailClient
from tests.support.dovecot import PASSWORD, Dovecot, create_certificate
from tests.support.imap_provider import ImapProvider

SPECIAL_USE_CONFIG = """
namespace inbox {
  mailbox Unwanted {
    special_use = \\Junk
  }
  mailbox Everything {
    special_use = \\All
  }
  mailbox Gone {
    special_use = \\Trash
  }
}
"""


@pytest.fixture(scope="package")
def dovecot():
    with Dovecot(SPECIAL_USE_CONFIG) as server:
        yield server


@pytest.fixture
def user(dovecot, home, monkeypatch):
    """Create an empty account that mailfilter can log in to, and return its login."""
    name = f"{os.urandom(4).hex()}@example.org"
    dovecot.add_user(name)
    for variable, value in dovecot.get_environment().items():
        monkeypatch.setenv(variable, value)
    return name


@pytest.fixture(scope="package")
def certificate_directory(tmp_path_factory):
    create_certificate(directory := tmp_path_factory.mktemp("certificate"))
    return directory


@pytest.fixture
def start_provider(certificate_directory, monkeypatch):
    """Return a function that starts an ImapProvider with a given profile, which mailfilter can log in to."""
    monkeypatch.setenv("MAILFILTER_IMAP_PASSWORD", PASSWORD)
    monkeypatch.setenv("MAILFILTER_IMAP_CA_FILE", str(certificate_directory / "cert.pem"))
    monkeypatch.setattr(pool, "count_cpus", lambda: 1)  # the server's threads make forking unsafe
    with ExitStack() as stack:
        yield lambda profile: stack.enter_context(ImapProvider(profile, certificate_directory))


@pytest.fixture
def delays(monkeypatch):
    """Replace the scheduler's clock with one that advances only by sleeping, and record the delays."""
    recorded_delays = []
    monkeypatch.setattr(sort_schedule, "sleep", recorded_delays.append)
    monkeypatch.setattr(sort_schedule, "monotonic", lambda: sum(recorded_delays))
    return recorded_delays


@pytest.fixture
def imap_client(dovecot, user):
    with dovecot.open_client(user) as client:
        yield ImapMailClient(client, dovecot.get_url(user))


@pytest.fixture
def maildir_client(tmp_path):
    return MaildirMailClient(tmp_path / "example.org/li/Maildir")


@pytest.fixture(params=[pytest.param("imap_client", marks=pytest.mark.integration), "maildir_client"])
def mail_client(request):
    return request.getfixturevalue(request.param)
