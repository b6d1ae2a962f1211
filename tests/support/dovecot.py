"""A private Dovecot on loopback, with TLS, for any number of users. Requires root."""

import os
import pwd
import shutil
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from imapclient import IMAPClient

from tests.support.commands import find_free_port, is_listening, require_program, require_root, wait_until

PASSWORD = "correct horse battery"

CONFIG_TEMPLATE = """\
base_dir = {root}/run
state_dir = {root}/state
log_path = {root}/log
protocols = imap
listen = 127.0.0.1
ssl = required
ssl_cert = <{root}/cert.pem
ssl_key = <{root}/key.pem
auth_failure_delay = 0
auth_mechanisms = plain xoauth2
auth_username_chars =
mail_location = maildir:~/Maildir
mail_plugins = zlib
mail_fsync = never
first_valid_uid = 1
passdb {{
  driver = passwd-file
  args = {root}/users/%u
}}
userdb {{
  driver = static
  args = uid={uid} gid={gid} home={root}/homes/%u
}}
namespace inbox {{
  inbox = yes
}}
service anvil {{
  chroot =
  unix_listener anvil-auth-penalty {{
    mode = 0
  }}
}}
service imap-login {{
  chroot =
  inet_listener imap {{
    port = {starttls_port}
  }}
  inet_listener imaps {{
    port = {port}
  }}
}}
"""


def create_certificate(directory):
    """Write cert.pem, a self-signed certificate for 127.0.0.1, and key.pem to `directory`."""
    request_options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    output_options = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    command = [require_program("openssl"), *request_options.split(), *output_options.split()]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


class Dovecot:
    """A context manager. `extra_config` is appended to CONFIG_TEMPLATE, and overrides its settings.

    `root` exists after construction and is world-readable, so scripts and sockets can be put there before startup.
    All mail belongs to the Unix user `mail_user`. The certificate is valid only for 127.0.0.1.
    """

    def __init__(self, extra_config="", mail_user="nobody"):
        require_root()
        self._dovecot = require_program("dovecot")
        self.extra_config = extra_config
        self.owner = pwd.getpwnam(mail_user)
        self.root = Path(tempfile.mkdtemp(prefix="dovecot-"))
        self.root.chmod(0o755)
        self.config_path = self.root / "dovecot.conf"
        self.certificate = self.root / "cert.pem"
        self.port, self.starttls_port = find_free_port(), find_free_port()

    def __enter__(self):
        create_certificate(self.root)
        for name in ("users", "homes"):
            (self.root / name).mkdir()
            (self.root / name).chmod(0o755)
        self.config_path.write_text(
            CONFIG_TEMPLATE.format(uid=self.owner.pw_uid, gid=self.owner.pw_gid, **vars(self)) + self.extra_config
        )
        self._process = subprocess.Popen([self._dovecot, "-F", "-c", self.config_path], stdin=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port) or self._process.poll() is not None)
        assert self._process.poll() is None, f"Dovecot did not start\n{self.read_log()}"
        return self

    def __exit__(self, *exc_info):
        self._process.terminate()
        self._process.wait(30)
        shutil.rmtree(self.root, ignore_errors=True)

    def add_user(self, user, password=PASSWORD):
        """Create `user` and return their home directory. Dovecot creates the Maildir at the first login."""
        passwd_path = self.root / "users" / user
        passwd_path.write_text(f"{user}:{{PLAIN.HEX}}{password.encode().hex()}\n")
        passwd_path.chmod(0o644)
        home = self.root / "homes" / user
        home.mkdir()
        self.set_mail_owner(home)
        return home

    def set_mail_owner(self, directory):
        """Make `mail_user` the owner of `directory`, recursively."""
        for path in (directory, *directory.rglob("*")):
            os.chown(path, self.owner.pw_uid, self.owner.pw_gid)

    def get_url(self, user, folder=""):
        return f"imaps://{user}@127.0.0.1:{self.port}/{folder}"

    def get_environment(self, password=PASSWORD):
        """Return the environment variables that mailfilter needs to log in."""
        return {"MAILFILTER_IMAP_PASSWORD": password, "MAILFILTER_IMAP_CA_FILE": str(self.certificate)}

    @contextmanager
    def open_client(self, user, password=PASSWORD):
        """Yield an IMAPClient that is logged in as `user`."""
        tls_context = ssl.create_default_context(cafile=self.certificate)
        with IMAPClient("127.0.0.1", self.port, ssl_context=tls_context, timeout=30) as client:
            client.plain_login(user, password)
            yield client

    def read_log(self):
        log_path = self.root / "log"
        return log_path.read_text() if log_path.exists() else ""
