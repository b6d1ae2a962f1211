"""A private Postfix on loopback, which relays all mail to one loopback port. Requires root."""

import contextlib
import os
import shutil
import signal
import smtplib
import subprocess
import tempfile
from pathlib import Path

from tests.support.commands import find_free_port, is_listening, require_program, require_root, wait_until
from tests.support.daemon import to_crlf

SETUPS = ("milter", "before-queue", "after-queue")
# Not in mynetworks, so Postfix treats it as an Internet client.
EXTERNAL_CLIENT_ADDRESS = "127.0.0.2"

MAIN_CF_TEMPLATE = """\
compatibility_level = 3.6
queue_directory = {root}/queue
data_directory = {root}/data
maillog_file = {root}/log
maillog_file_prefixes = {root}
myhostname = mx.example.net
mydestination =
relay_domains = example.net
mynetworks = 127.0.0.1/32
inet_interfaces = 127.0.0.1
inet_protocols = ipv4
alias_maps =
alias_database =
relayhost = [127.0.0.1]:{relay_port}
smtp_dns_support_level = disabled
smtp_line_length_limit = 0
smtpd_peername_lookup = no
smtpd_client_connection_count_limit = 0
smtpd_error_sleep_time = 0
in_flow_delay = 0
minimal_backoff_time = 1s
maximal_backoff_time = 2s
queue_run_delay = 1s
"""
MASTER_CF_TEMPLATE = """\
127.0.0.1:{port} inet n - n - - smtpd
pickup unix n - n 60 1 pickup
cleanup unix n - n - 0 cleanup
qmgr unix n - n 1 1 qmgr
rewrite unix - - n - - trivial-rewrite
bounce unix - - n - 0 bounce
defer unix - - n - 0 bounce
trace unix - - n - 0 bounce
flush unix n - n - 0 flush
proxymap unix - - n - - proxymap
smtp unix - - n - - smtp
relay unix - - n - - smtp
lmtp unix - - n - - lmtp
local unix - n n - - local
error unix - - n - - error
retry unix - - n - - error
discard unix - - n - - discard
anvil unix - - n - 1 anvil
scache unix - - n - 1 scache
postlog unix-dgram n - n - 1 postlogd
"""


class Postfix:
    """A context manager that accepts mail for example.net on `port`. Call `configure` and `apply_recipes` first.

    `wrapper` is a command prefix for the master process. `root` exists after construction and is world-readable.
    """

    def __init__(self, relay_port, wrapper=()):
        require_root()
        self._postfix, self._postconf = require_program("postfix"), require_program("postconf")
        self._wrapper = wrapper
        self.port = find_free_port()
        self.root = Path(tempfile.mkdtemp(prefix="postfix-"))
        for directory in (self.root, *(self.root / name for name in ("etc", "queue", "data"))):
            directory.mkdir(exist_ok=True)
            directory.chmod(0o755)
        shutil.chown(self.root / "data", "postfix")
        (self.root / "etc/main.cf").write_text(MAIN_CF_TEMPLATE.format(root=self.root, relay_port=relay_port))
        (self.root / "etc/master.cf").write_text(MASTER_CF_TEMPLATE.format(port=self.port))
        self._env = {"MAIL_CONFIG": str(self.root / "etc"), "PATH": f"{Path(self._postconf).parent}:{os.defpath}"}

    def __enter__(self):
        # Postfix delays reading a configuration file with a very recent mtime.
        for file in (self.root / "etc").iterdir():
            os.utime(file, (0, 0))
        self._run(self._postfix, "post-install", "create-missing")
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()
        if exc_info[0]:
            print(self.read_log()[-6000:])
        shutil.rmtree(self.root, ignore_errors=True)

    def start(self):
        """Start the master process. It can restart after `kill`, with its queue preserved."""
        master = Path(self.configure("-h", "daemon_directory").strip(), "master")
        self._process = subprocess.Popen([*self._wrapper, master, "-d"], env=self._env, start_new_session=True)
        wait_until(lambda: is_listening(self.port) or self._process.poll() is not None)
        assert self._process.poll() is None, f"Postfix did not start\n{self.read_log()[-2000:]}"
        return self

    def kill(self):
        """Send SIGKILL to Postfix's process group, which `start` created."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        wait_until(lambda: not is_listening(self.port))

    def configure(self, *arguments):
        return self._run(self._postconf, *arguments)

    def apply_recipes(self, *scripts):
        """Run the recipe `scripts`, with `port` substituted for port 25."""
        for script in scripts:
            os.utime(self.root / "etc/main.cf", (0, 0))
            self._run("sh", "-c", script.replace("smtp/inet", f"127.0.0.1:{self.port}/inet"))
        return self

    def apply_setup(self, recipes, setup):
        return self.apply_recipes(
            recipes.read_recipe("postfix/listener.sh"), recipes.read_recipe(f"postfix/{setup}.sh")
        )

    def send(self, raw, sender="a@example.org", recipients=("b@example.net",)):
        """Send one message from an external client, and return the code of the last reply."""
        options = ["BODY=8BITMIME"] + ["SMTPUTF8"] * (not "".join([sender, *recipients]).isascii())
        with self.connect() as client:
            try:
                refused = client.sendmail(sender, recipients, to_crlf(raw), options)
            except smtplib.SMTPResponseException as error:
                return error.smtp_code
            except smtplib.SMTPRecipientsRefused as error:
                refused = error.recipients
        return max((code for code, _ in refused.values()), default=250)

    def run_sendmail(self, raw, recipient):
        """Submit one message locally with the sendmail command."""
        sendmail = require_program("sendmail", Path(self._postconf).parent)
        subprocess.run([sendmail, "-i", "-f", "cron@example.net", recipient], input=raw, env=self._env, check=True)

    def connect(self):
        return smtplib.SMTP("127.0.0.1", self.port, "client.example.org", 120, (EXTERNAL_CLIENT_ADDRESS, 0))

    def has_queued_mail(self):
        """Return whether any mail is queued. An incomplete queue file has no execute bit, and does not count."""
        queues = (self.root / "queue" / name for name in ("deferred", "incoming", "active") * 2)
        files = (Path(directory, name) for queue in queues for directory, _, names in os.walk(queue) for name in names)
        return any(os.access(file, os.X_OK) or not file.exists() for file in files)

    def read_log(self):
        log_path = self.root / "log"
        return log_path.read_text(errors="replace") if log_path.exists() else ""

    def _run(self, *command):
        result = subprocess.run(command, env=self._env, capture_output=True, text=True, umask=0o022)
        assert result.returncode == 0 and "warning" not in result.stderr, result.stderr + self.read_log()
        return result.stdout
