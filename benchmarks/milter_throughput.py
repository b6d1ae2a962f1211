"""Messages a second under a real Postfix on signed mail: our milter, beside rspamd with its default modules.

    python -m benchmarks.milter_throughput DIRECTORY [--messages 1000] [--clients 16]

Both learn the first 500 of each class, have two workers, and query one unbound on loopback. Each later message is
signed for its From domain with RSA-2048, and sent once to each of three Postfixes, which take turns. Ours checks SPF,
DKIM, DMARC and two blocklists. rspamd lacks only what needs the Internet, its fuzzy servers and remote maps, and it
neither rejects nor greylists. Needs root, rspamd with Hyperscan, Redis, unbound, rbldnsd and the `test` group.
"""

import re
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from itertools import batched
from pathlib import Path

import dkim

from benchmarks.load import measure_under_load, submit_message, to_smtp_data
from benchmarks.mail import build_argument_parser, print_results, write_by_class
from benchmarks.milter_time import create_postfix, split_corpus
from benchmarks.peers import STARTUP_TIMEOUT, Mailfilter, Rspamd
from mailfilter.message.headers.trace import parse_from_addresses
from tests.authentication.zones import BLOCKLISTS, OTHER_CLIENT, generate_rsa_key, sign_mail
from tests.support.commands import wait_until
from tests.support.daemon import Daemon
from tests.support.dns import run_dns_server

TURN_MESSAGE_COUNT = 200
WARM_UP_COUNT = 40
RSPAMD_CONFIG = """
.include "$CONFDIR/common.conf"
options {{
    pidfile = "$DBDIR/rspamd.pid";
    .include "$CONFDIR/options.inc"
    .include(priority=1,duplicate=merge) "$CONFDIR/local.d/options.inc"
}}
logging {{ type = "file"; filename = "$DBDIR/rspamd.log"; level = "info"; }}
worker "controller" {{ bind_socket = "127.0.0.1:{controller}"; secure_ip = "127.0.0.1"; }}
worker "rspamd_proxy" {{
    bind_socket = "{socket} mode=0666"; count = 2; milter = true;
    upstream "local" {{ default = true; self_scan = true; }}
}}
"""


class DefaultRspamd(Rspamd):
    """Runs on a copy of the packaged configuration, in which an empty file replaces each URL."""

    def __init__(self, socket, dns_address):
        super().__init__()
        self._socket, self._dns_address = socket, dns_address

    def wait_until_compiled(self):
        """Wait for the Hyperscan patterns. Until then rspamd is slower, and its compiler occupies a core."""
        log_path = self.temp_directory / "rspamd.log"
        wait_until(lambda: b"hyperscan database of" in log_path.read_bytes(), STARTUP_TIMEOUT)

    def _write_config(self):
        directory, empty_map = self.temp_directory / "etc", self.temp_directory / "empty.map"
        empty_map.touch()
        shutil.copytree("/etc/rspamd", directory, ignore=shutil.ignore_patterns("*.local*", "local.d", "override.d"))
        for file in (directory / "modules.d").iterdir():
            file.write_text(re.sub(r"(?:sign\+)?https?://[^\"'\s]+", str(empty_map), file.read_text()))
        overrides = {
            "options.inc": f'dns {{ nameserver = ["{self._dns_address}"]; }}',
            "classifier-bayes.conf": f'servers = "127.0.0.1:{self.ports["redis"]}";',
            "actions.conf": "reject = 1000; greylist = null;",
            "milter_headers.conf": 'use = ["authentication-results"];',
            **dict.fromkeys(("fuzzy_check.conf", "greylist.conf", "rspamd_update.conf"), "enabled = false;"),
        }
        (directory / "local.d").mkdir()
        for name, text in overrides.items():
            (directory / "local.d" / name).write_text(text)
        (directory / "rspamd.conf").write_text(RSPAMD_CONFIG.format(socket=self._socket, **self.ports))
        variables = (f"--var={name}={directory}" for name in ("CONFDIR", "LOCAL_CONFDIR"))
        return [f"--config={directory}/rspamd.conf", *variables]


def sign_messages(raws):
    """Return the SMTP data of those `raws` that can be signed, and the TXT records that verify them."""
    payloads, records = [], {"example.org": f"v=spf1 ip4:{OTHER_CLIENT} -all"}
    for raw in raws:
        match = re.search(r"@((?:[a-z0-9-]{1,40}\.){1,4}[a-z]{2,20})$", "".join(parse_from_addresses(raw)[:1]).lower())
        domain = match[1] if match else "vendor.example"
        with suppress(dkim.DKIMException):
            payloads.append(to_smtp_data(sign_mail(raw.replace(b"\r", b""), domain)))
            records |= {f"rsa._domainkey.{domain}": generate_rsa_key()[1], f"_dmarc.{domain}": "v=DMARC1; p=reject"}
    return payloads, records


def main():
    parser = build_argument_parser(__doc__)
    parser.add_argument("--messages", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()
    training_set, raws = split_corpus(args.corpus, args.messages)
    payloads, records = sign_messages(raws)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scratch.chmod(0o755)
        dns_address = stack.enter_context(run_dns_server(scratch, records, BLOCKLISTS))
        ours = stack.enter_context(Mailfilter())
        rspamd = stack.enter_context(DefaultRspamd(scratch / "rspamd", dns_address))
        folders = write_by_class(ours.temp_directory, training_set)
        ours.train(*folders)
        rspamd.train(*folders)
        rspamd.wait_until_compiled()
        flags = "--dns-resolver", dns_address, "--ip-blocklists=ip.test", "--domain-blocklists=domain.test"
        stack.enter_context(
            Daemon("--milter", f"unix:{scratch / ours.name}", *flags, protocols="", workers=2, env=ours.env)
        )
        milters = {"no milter": ""} | {name: f"unix:{scratch / name}" for name in (ours.name, rspamd.name)}
        # Postfix matches only the fields that a milter adds. Both filters would exempt a loopback client from SPF.
        settings = (
            "milter_header_checks = regexp:{{/^Authentication-Results:.*dkim=pass|AUTH_PASSED/ INFO verified}}",
            "smtpd_authorized_xclient_hosts = 127.0.0.1",
        )
        servers = {name: stack.enter_context(create_postfix(milter, *settings)) for name, milter in milters.items()}
        seconds, refused_counts = Counter(), Counter()
        senders = {name: partial(submit_message, servers[name].port, client=OTHER_CLIENT) for name in servers}
        for send in senders.values():
            measure_under_load(send, payloads[:WARM_UP_COUNT], args.clients)
        for turn in batched(payloads[WARM_UP_COUNT:], TURN_MESSAGE_COUNT, strict=False):
            for name, send in senders.items():
                result = measure_under_load(send, turn, args.clients)
                seconds[name] += len(turn) / result.rate
                refused_counts[name] += result.refused_count
        rows = [
            (name, f"{(len(payloads) - WARM_UP_COUNT) / seconds[name]:.0f}", str(count), str(refused_counts[name]))
            for name, server in servers.items()
            for count in [server.read_log().count(": verified\n")]
        ]
    print_results(("Milter", "Messages a second", "Verified, with warm-up", "Refused"), rows)
    print(f"\nOurs over rspamd's: {seconds[rspamd.name] / seconds[ours.name]:.2f}")


if __name__ == "__main__":
    main()
