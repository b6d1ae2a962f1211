import shutil
import subprocess

import dkim
import pytest

from tests.support.commands import require_program
from tests.support.host import Host
from tests.support.mail import train_on_samples
from tests.support.recipes import Recipes


@pytest.fixture
def recipes():
    return Recipes()


@pytest.fixture(scope="session")
def deploy_home_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    train_on_samples(directory, MAILFILTER_HOME=directory / "home", MAILFILTER_DATABASE="")
    return directory / "home"


@pytest.fixture
def trained_home(home, deploy_home_template):
    return shutil.copytree(deploy_home_template, home)


@pytest.fixture
def host():
    with Host() as host:
        yield host


@pytest.fixture
def trained_host(host, deploy_home_template):
    host.install_model(deploy_home_template)
    return host


@pytest.fixture(scope="session")
def signer():
    return DkimSigner()


class DkimSigner:
    """Signs and verifies DKIM with the strictest canonicalization, simple/simple. The public key bypasses DNS."""

    def __init__(self):
        openssl = require_program("openssl")
        self._key = subprocess.run([openssl, "genrsa", "2048"], capture_output=True, check=True).stdout
        public_key = subprocess.run(
            [openssl, "rsa", "-pubout"], input=self._key, capture_output=True, check=True
        ).stdout
        self.dns_record = b"v=DKIM1; p=" + b"".join(public_key.splitlines()[1:-1])

    def sign(self, raw):
        canonicalization = (b"simple", b"simple")
        return dkim.sign(raw, b"key", b"example.org", self._key, canonicalize=canonicalization, linesep=b"\n") + raw

    def verify(self, raw):
        return dkim.verify(raw, dnsfunc=lambda *_, **__: self.dns_record)
