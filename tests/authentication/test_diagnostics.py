import json

import pytest

from mailfilter.authentication.diagnostics import check_dmarc_policies, check_dns
from mailfilter.config.loading import load_settings
from mailfilter.errors import ConfigError
from tests.authentication.zones import ACCESS_KEY
from tests.support.commands import run_mailfilter
from tests.support.dns import ScriptedDnsServer


@pytest.mark.parametrize(
    ("value", "expected"),
    [(" System ", "system"), ("127.0.0.1", "127.0.0.1:53"), ("::1", "[::1]:53"), ("[::1]:5353", "[::1]:5353")],
)
def test_resolver_setting_is_normalized(value, expected):
    assert load_settings(flags={"dns_resolver": value}).dns_resolver == expected


@pytest.mark.parametrize("value", ["unix:/run/dns", "127.0.0.1:0", "yes"])
def test_invalid_resolver_setting_is_rejected(value):
    with pytest.raises(ConfigError, match="dns_resolver must be HOST:PORT or system"):
        load_settings(flags={"dns_resolver": value})


def test_working_resolver_and_zones_have_no_problem(dns_address):
    flags = {"dns_resolver": dns_address, "ip_blocklists": "ip.test", "domain_blocklists": "domain.test"}
    assert check_dns(load_settings(flags=flags)) == []


def test_status_explains_each_zone_without_its_access_key(dns_address, trained_filter):
    zones = f"all.test,refusing.test,{ACCESS_KEY}.keyed.test,ip.test"
    result = run_mailfilter("status", "--json", "--dns-resolver", dns_address, "--ip-blocklists", zones, status=None)
    status = json.loads(result.stdout)
    lists_all, refusing, keyed = status["advice"]
    assert not status["healthy"]
    assert lists_all.startswith("all.test in ip_blocklists lists everything")
    assert "127.255.255.254" in refusing and "public resolvers" in refusing
    assert keyed.startswith("***.keyed.test in ip_blocklists does not list its RFC 5782 test entry")


def test_dead_resolver_is_one_problem():
    with ScriptedDnsServer(lambda _: None) as server:
        flags = {"dns_resolver": server.address, "dns_timeout": 0.2, "ip_blocklists": "ip.test,all.test"}
        [problem] = check_dns(load_settings(flags=flags))
    assert (problem.setting_name, problem.is_fault) == ("dns_resolver", True)


def test_blocklist_without_resolver_is_a_warning():
    [problem] = check_dns(load_settings(flags={"ip_blocklists": "ip.test"}))
    assert (problem.description, problem.is_fault) == ("ip_blocklists has no effect without dns_resolver.", False)


def test_local_domains_without_enforced_policy_are_reported(dns_address):
    flags = {"dns_resolver": dns_address, "local_domains": "site.example,monitored.example,unpublished.example"}
    problems = check_dmarc_policies(load_settings(flags=flags))
    assert [problem.description.split()[0] for problem in problems] == ["monitored.example", "unpublished.example"]
