"""mailfilter, bogofilter and rspamd's Bayes behind one interface, each with an empty model in a temporary directory.

`train` takes a directory of ham and one of spam. `classify` returns (score, is spam) for each file, sorted by name.
"""

import json
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from tests.support.commands import MAILFILTER, find_free_port, is_listening, wait_until

CLIENT_COUNT = 4
# rspamd compiles its patterns at startup, which takes over a minute on a busy machine.
STARTUP_TIMEOUT = 240


@contextmanager
def run_server(command, port):
    """Run `command` as a server on the loopback `port`, until the block exits."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port), STARTUP_TIMEOUT)
            if process.poll() is not None:
                raise SystemExit(f"{command[0]} did not start")
            yield process
        finally:
            process.terminate()


class Peer(ExitStack):
    def __enter__(self):
        self.temp_directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        return self

    def run_classifier(self, directory):
        """Run only the filter's own part of `classify`, for timing."""
        return self.classify(directory)


class Mailfilter(Peer):
    name = "mailfilter"

    @property
    def env(self):
        """The environment with default settings, whatever the caller's are, except for `authserv_id`."""
        is_setting = re.compile("MAILFILTER_(?!AUTHSERV_ID$)").match
        others = {name: value for name, value in os.environ.items() if not is_setting(name)}
        return others | {"MAILFILTER_HOME": str(self.temp_directory / "home")}

    def run(self, *arguments, stdin=b""):
        command = [MAILFILTER, *map(str, arguments)]
        return subprocess.run(command, input=stdin, env=self.env, stdout=subprocess.PIPE, check=True).stdout

    def train(self, ham, spam):
        self.run("train", "--ham", ham, "--spam", spam)

    def run_classifier(self, directory):
        return self.run("classify", "--json", directory)

    def classify(self, directory):
        lines = self.run_classifier(directory).splitlines()
        return [(row["score"], row["verdict"] == "spam") for row in json.loads(b"[%s]" % b",".join(lines))]


class Bogofilter(Peer):
    name = "bogofilter"
    SPAM_CUTOFF = 0.99

    def run_bulk(self, mode, directory):
        listing = "\n".join(sorted(entry.path for entry in os.scandir(directory))) + "\n"
        command = ["bogofilter", "--no-config-file", f"--bogofilter-dir={self.temp_directory}", "-b", mode]
        return subprocess.run(command, input=listing, capture_output=True, text=True).stdout

    def train(self, ham, spam):
        self.run_bulk("-n", ham)
        self.run_bulk("-s", spam)

    def run_classifier(self, directory):
        return self.run_bulk("-TT", directory)

    def classify(self, directory):
        scores_by_path = dict(line.rsplit(None, 1) for line in self.run_classifier(directory).splitlines())
        scores = (float(scores_by_path.get(str(path), 0.5)) for path in sorted(directory.iterdir()))
        return [(score, score >= self.SPAM_CUTOFF) for score in scores]


class Rspamd(Peer):
    """Only its Bayes classifier runs, on a private Redis, with two workers. `ports` has "milter" too."""

    name = "rspamd"

    def __enter__(self):
        super().__enter__()
        self.ports = {use: find_free_port() for use in ("redis", "normal", "controller", "milter", "resolver")}
        redis = ["redis-server", "--port", self.ports["redis"], "--bind", "127.0.0.1", "--dir", self.temp_directory]
        self.enter_context(run_server([*redis, "--save", ""], self.ports["redis"]))
        rspamd = ["rspamd", "--no-fork", "--insecure", *self._write_config(), f"--var=DBDIR={self.temp_directory}"]
        self.enter_context(run_server(rspamd, self.ports["controller"]))
        return self

    def _write_config(self):
        """Write the configuration, and return the arguments that select it."""
        file = self.temp_directory / "rspamd.json"
        file.write_text(json.dumps(self._build_settings()))
        return [f"--config={file}"]

    def _build_settings(self):
        addresses = {use: f"127.0.0.1:{port}" for use, port in self.ports.items()}
        directory = str(self.temp_directory)
        return {
            "options": {
                "filters": "",
                "dns": {"nameserver": [addresses["resolver"]]},
                "url_tld": "/usr/share/rspamd/effective_tld_names.dat",
                "classify_headers": ["User-Agent", "X-Mailer", "Content-Type", "X-MimeOLE"],
                "tempdir": directory,
                "hs_cache_dir": directory,
                "pidfile": f"{directory}/rspamd.pid",
            },
            "logging": {"type": "console", "level": "error"},
            "redis": {"servers": addresses["redis"]},
            "actions": {"add_header": 6, "reject": 1000},
            "group": {"statistics": {"symbols": {"BAYES_HAM": {"weight": -7}, "BAYES_SPAM": {"weight": 7}}}},
            "classifier": {
                "bayes": {
                    "backend": "redis",
                    "new_schema": True,
                    "tokenizer": {"name": "osb"},
                    "min_learns": 1,
                    "min_tokens": 11,
                    "statfile": {"BAYES_HAM": {"spam": False}, "BAYES_SPAM": {"spam": True}},
                }
            },
            "worker": {
                "normal": {"bind_socket": addresses["normal"], "count": 2},
                "controller": {"bind_socket": addresses["controller"], "secure_ip": "127.0.0.1"},
                "rspamd_proxy": {
                    "bind_socket": addresses["milter"],
                    "count": 2,
                    "milter": True,
                    "upstream": {"local": {"default": True, "self_scan": True}},
                },
            },
        }

    def post_message(self, worker, route, raw):
        with closing(HTTPConnection("127.0.0.1", self.ports[worker], timeout=60)) as connection:
            connection.request("POST", route, raw)
            return connection.getresponse().read()

    def _post_directory(self, worker, route, directory):
        with ThreadPoolExecutor(CLIENT_COUNT) as clients:
            return list(
                clients.map(
                    lambda path: self.post_message(worker, route, path.read_bytes()), sorted(directory.iterdir())
                )
            )

    def train(self, ham, spam):
        self._post_directory("controller", "/learnham", ham)
        self._post_directory("controller", "/learnspam", spam)

    def classify(self, directory):
        scores = (
            json.loads(answer).get("score", 0) for answer in self._post_directory("normal", "/checkv2", directory)
        )
        return [(score, score > 0) for score in scores]
