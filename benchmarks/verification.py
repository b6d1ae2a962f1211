"""Measures the proxy's throughput on signed mail, with a resolver that is 50 ms slow and with one that is dead.

    python -m benchmarks.verification [--messages 2000] [--clients 64] [--workers 2]

Each message gets SPF, DKIM, DMARC and two blocklists. In the uncached run, it has a domain of its own. Everything runs
on loopback. Needs Linux, Postfix, unbound, rbldnsd and the `test` group.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.load import measure_under_load, run_smtp_sink, submit_message, to_smtp_data
from tests.authentication.zones import BLOCKLISTS, OTHER_CLIENT, build_txt_records, sign_mail
from tests.support.commands import find_free_port
from tests.support.daemon import Daemon
from tests.support.dns import create_dns_proxy, run_dns_server
from tests.support.mail import make_sample, train_on_samples

RECEIVED_FIELD = f"Received: from a.test (a.test [{OTHER_CLIENT}]) by mx.example.net with ESMTP\n".encode()


def make_payload(index, domain, selector):
    raw = make_sample(index, spam=False).replace(b"a@example.org", f"a@{domain}".encode())
    return to_smtp_data(RECEIVED_FIELD + sign_mail(raw + f"https://{domain}/\n".encode(), domain, selector))


def get_worker_cpu_seconds(daemon):
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in daemon.list_worker_pids())
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--messages", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    records = build_txt_records() | {"example.org": f"v=spf1 ip4:{OTHER_CLIENT} -all"}
    domains = [f"sender{index}.example" for index in range(args.messages)]
    for domain in domains:
        records[f"ed._domainkey.{domain}"] = records["ed._domainkey.vendor.example"]
        records[f"_dmarc.{domain}"] = "v=DMARC1; p=reject"
    # dkimpy signs slowly with RSA, so those messages repeat.
    rsa_payloads = [make_payload(index, "vendor.example", "rsa") for index in range(20)] * (args.messages // 20)
    runs = (
        ("No resolver", None, rsa_payloads),
        ("50 ms, RSA-2048, cached", (), rsa_payloads),
        ("50 ms, Ed25519, uncached", (), [make_payload(index, domain, "ed") for index, domain in enumerate(domains)]),
        ("Dead resolver", [""], rsa_payloads[: args.clients]),
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        run_smtp_sink(port := find_free_port()),
        run_dns_server(Path(scratch), records, BLOCKLISTS) as dns_address,
    ):
        train_on_samples(Path(scratch), MAILFILTER_HOME=(home := Path(scratch, "home")))
        for name, dropped_labels, payloads in runs:
            with create_dns_proxy(dns_address, 0.05, dropped_labels or ()) as proxy:
                flags = ["--home", home, "--relay", f"127.0.0.1:{port}"]
                if dropped_labels is not None:
                    flags += (
                        "--dns-resolver",
                        proxy.address,
                        "--ip-blocklists=ip.test",
                        "--domain-blocklists=domain.test",
                    )
                with Daemon(*flags, workers=args.workers) as daemon:
                    result = measure_under_load(partial(submit_message, daemon.ports["smtp"]), payloads, args.clients)
                    cpu_ms = 1000 * get_worker_cpu_seconds(daemon) / len(payloads)
                    print(
                        f"{name}: {result.rate:.0f} messages/s, p99 {result.p99:.2f} s, {cpu_ms:.1f} ms of CPU each, "
                        f"{daemon.log.count('dkim=pass')} passed, {result.refused_count} refused"
                    )


if __name__ == "__main__":
    main()
