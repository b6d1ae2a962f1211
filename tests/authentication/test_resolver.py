"""A host name in `dns_resolver`, with `getaddrinfo` replaced by a mock."""

import socket
import threading

from tests.authentication.test_verification import create_filter, get_summary
from tests.authentication.zones import make_mail


def test_slow_host_lookup_runs_once_and_does_not_exceed_dns_timeout(dns_address, monkeypatch):
    host, _, port = dns_address.rpartition(":")
    unblocked, queried_hosts = threading.Event(), []

    def get_address_info(name, *_, **__):
        queried_hosts.append(name)
        unblocked.wait()
        return [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", (host, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", get_address_info)
    engine = create_filter(f"resolver.test:{port}", dns_timeout=0.5)
    assert [get_summary(engine, make_mail()) for _ in range(2)] == ["spf=temperror"] * 2
    assert queried_hosts == ["resolver.test"]
    unblocked.set()
    assert get_summary(engine, make_mail()) == "spf=pass dmarc=fail"
