"""DNS servers on loopback that can reach nothing else: unbound with rbldnsd, and a proxy that delays or drops queries.

with run_dns_server(directory, {"example.org": "v=spf1 -all"}, {"bl.test": ("ip4set", "203.0.113.9")}) as address:
    Daemon("--dns-resolver", address, "--ip-blocklists", "bl.test")
"""

import asyncio
import os
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dns.exception
import dns.message
import dns.query

from tests.support.commands import find_free_port, require_program, wait_until


@contextmanager
def run_dns_server(directory, txt_records, blocklists=None, ttl=300):
    """Run unbound, and yield its address as a value of `dns_resolver`. Names that are not configured do not exist.

    `txt_records` maps names to text. `blocklists` maps each zone to an rbldnsd dataset type and the dataset's text.
    """
    port = find_free_port()
    lines = [
        f"server:\ninterface: 127.0.0.1\nport: {port}\noutgoing-interface: 127.0.0.1\ndo-ip6: no\nso-reuseport: no",
        'username: ""\nchroot: ""\npidfile: ""\nuse-syslog: no\nverbosity: 0\nmodule-config: "iterator"',
        'do-not-query-localhost: no\nqname-minimisation: no\nlocal-zone: "test." nodefault\nlocal-zone: "." static',
        f"local-data: '. {ttl} SOA ns.test. admin.test. 1 1 1 1 {ttl}'",
        *(f"local-data: '{name}. {ttl} TXT {_format_txt(text)}'" for name, text in txt_records.items()),
        *(f'local-zone: "{zone}." transparent' for zone in blocklists or ()),
    ]
    with ExitStack() as stack:
        if blocklists:
            rbldnsd_port = stack.enter_context(_run_rbldnsd(blocklists))
            lines += [f'stub-zone:\nname: "{zone}."\nstub-addr: 127.0.0.1@{rbldnsd_port}' for zone in blocklists]
        (directory / "unbound.conf").write_text("\n".join(lines) + "\n")
        stack.enter_context(_run_server([require_program("unbound"), "-d", "-c", directory / "unbound.conf"], port))
        yield f"127.0.0.1:{port}"


class ScriptedDnsServer:
    """A UDP server that replies with `build_response(query bytes)` after `delay` seconds, or not at all for None."""

    def __init__(self, build_response, delay=0.0):
        self.build_response, self.delay = build_response, delay
        self.queries = []
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self._socket.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._loop.add_reader(self._socket, self._handle_query)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._socket.close()

    @property
    def queried_names(self):
        return [dns.message.from_wire(query).question[0].name.to_text(True) for query in self.queries]

    def _handle_query(self):
        query, client = self._socket.recvfrom(4096)
        self.queries.append(query)
        if response := self.build_response(query):
            self._loop.call_later(self.delay, self._socket.sendto, response, client)


def create_dns_proxy(address, delay=0.0, dropped_labels=()):
    """Return a server that relays to the loopback `address`, except for queries that contain `dropped_labels`."""

    def relay_query(query):
        if any(label.encode() in query for label in dropped_labels):
            return None
        with socket.socket(type=socket.SOCK_DGRAM) as upstream:
            upstream.settimeout(10)
            upstream.sendto(query, ("127.0.0.1", int(address.partition(":")[2])))
            return upstream.recv(65_535)

    return ScriptedDnsServer(relay_query, delay)


def _format_txt(text):
    return " ".join(f'"{text[start : start + 255]}"' for start in range(0, len(text), 255))


@contextmanager
def _run_rbldnsd(blocklists):
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)  # started by root, rbldnsd reads its files as `nobody`
        command = [require_program("rbldnsd"), "-n", "-b", f"127.0.0.1/{port}", "-w", directory]
        command += ["-u", "nobody"] if os.geteuid() == 0 else []
        for zone, (dataset_type, text) in blocklists.items():
            Path(directory, zone).write_text(f"$SOA 300 ns.test. admin.test. 1 1 1 1 300\n{text}\n")
            Path(directory, zone).chmod(0o644)
            command.append(f"{zone}:{dataset_type}:{zone}")
        with _run_server(command, port):
            yield port


@contextmanager
def _run_server(command, port):
    def is_answering():
        assert process.poll() is None, process.stdout.read()
        try:
            return dns.query.udp(dns.message.make_query("ready.invalid", "A"), "127.0.0.1", 0.2, port)
        except dns.exception.Timeout:
            return False

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            wait_until(is_answering)
            yield
        finally:
            process.kill()
