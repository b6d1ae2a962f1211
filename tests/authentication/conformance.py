"""Runs pyspf's RFC 7208 suite and Valimail's ARC validation suite through our entry points and our DNS client.

    python -m tests.authentication.conformance rfc7208-tests.yml arc-validation-tests.yml

The suites are not part of this repository. It prints each mismatch, and exits 1 if there is one.
"""

import asyncio
import sys
from functools import partial
from pathlib import Path

import dns.message
import dns.name
import dns.rcode
import dns.rdata
import dns.rdatatype
import dns.rrset
import yaml
from dns.rdtypes.ANY.TXT import TXT

from mailfilter.authentication.arc import parse_chain, validate_chain
from mailfilter.authentication.resolver import QuerySession, Resolver
from mailfilter.authentication.signatures import split_message
from mailfilter.authentication.spf import evaluate_spf
from mailfilter.config.settings import Settings
from tests.support.dns import ScriptedDnsServer


def build_rdata(record_type, value):
    if record_type == "TXT":
        text = "".join(value).encode()
        return TXT("IN", "TXT", [text[start : start + 255] for start in range(0, len(text) or 1, 255)])
    if record_type in ("MX", "PTR", "CNAME"):
        preference, host = value if record_type == "MX" else ("", value)
        value = f"{preference} {host.removesuffix('.')}."
    return dns.rdata.from_text("IN", record_type, value)


def build_response(zone, query_bytes):
    """Answer from `zone`, in the SPF suite's format. A timeout is simulated with SERVFAIL, which is faster."""
    query = dns.message.from_wire(query_bytes)
    response, name = dns.message.make_response(query), query.question[0].name
    record_type = dns.rdatatype.to_text(query.question[0].rdtype)
    for _ in range(10):
        entries = zone.get(b".".join(name.labels[:-1]).decode().lower())
        if entries is None:
            response.set_rcode(dns.rcode.NXDOMAIN)
            return response.to_wire()
        records = [item for entry in entries if entry != "TIMEOUT" for item in entry.items()]
        if not any(kind == "TXT" for kind, _ in records):  # the suite expects SPF records to be served as TXT
            records = [("TXT" if kind == "SPF" else kind, value) for kind, value in records]
        answer_type = "CNAME" if any(kind == "CNAME" for kind, _ in records) else record_type
        values = [value for kind, value in records if kind == answer_type and value != "NONE"]
        if "TIMEOUT" in values or ("TIMEOUT" in entries and not values):
            break
        if values:
            response.answer.append(dns.rrset.from_rdata_list(name, 60, [build_rdata(answer_type, v) for v in values]))
        if answer_type != "CNAME":
            return response.to_wire()
        name = response.answer[-1][0].target
    response.answer.clear()
    response.set_rcode(dns.rcode.SERVFAIL)
    return response.to_wire()


async def run_case(case, settings):
    """Return the actual result of `case`, and the results that it allows."""
    session = QuerySession(settings, Resolver(settings.dns_resolver, settings.dns_timeout))
    if "mailfrom" in case:
        expected = case["result"] if isinstance(case["result"], list) else [case["result"]]
        return await evaluate_spf(session, case["host"], case["mailfrom"], case["helo"]), expected
    raw = case["message"].encode()
    fields, body_offset = split_message(raw)
    # An empty `cv` is a chain that its last sealer marked as failed.
    expected = (case["cv"] or "").strip().lower() or "fail"
    return await validate_chain(session, parse_chain(fields, raw, body_offset), fields), [expected]


def run_suite(path):
    """Print the results of the suite at `path`, and return the number of mismatches."""
    case_count = mismatch_count = 0
    for scenario in filter(None, yaml.safe_load_all(path.read_bytes())):
        zone = {name.lower(): entries for name, entries in scenario.get("zonedata", {}).items()}
        zone |= {name.lower(): [{"TXT": text}] for name, text in scenario.get("txt-records", {}).items()}
        with ScriptedDnsServer(partial(build_response, zone)) as server:
            for name, case in scenario["tests"].items():
                actual, expected = asyncio.run(run_case(case, Settings(Path(), dns_resolver=server.address)))
                case_count += 1
                if actual not in expected:
                    mismatch_count += 1
                    print(f"{name}: {actual}, expected {' or '.join(expected)}")
    print(f"{path.name}: {case_count - mismatch_count} of {case_count} match")
    return mismatch_count


if __name__ == "__main__":
    sys.exit(sum(run_suite(Path(argument)) for argument in sys.argv[1:]) > 0)
