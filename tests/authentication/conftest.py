import pytest

from tests.authentication.zones import BLOCKLISTS, build_txt_records
from tests.support.dns import run_dns_server


@pytest.fixture(scope="module")
def dns_address(tmp_path_factory):
    with run_dns_server(tmp_path_factory.mktemp("dns"), build_txt_records(), BLOCKLISTS) as address:
        yield address
