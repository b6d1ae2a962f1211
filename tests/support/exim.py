"""Debian's Exim on a Host, with Debian's DATA ACL. It receives SMTP over a pipe and delivers to a Maildir.

Exim's packages conflict with Postfix's, so MAILFILTERTEST_EXIM may name a directory in which they are unpacked.
"""

import os
import re
import subprocess
from pathlib import Path

from tests.support.commands import skip_missing_dependency
from tests.support.daemon import to_crlf

CONFIG_TEMPLATE = """\
.include {deploy}/main.conf
primary_hostname = mx.example.net
domainlist local_domains = @ : localhost : example.net
domainlist relay_to_domains = *.relayed.example
exim_path = {root}/usr/sbin/exim4
spool_directory = {home}/spool
log_file_path = {home}/spool/%slog
keep_environment =
tls_advertise_hosts =
acl_smtp_rcpt = accept
acl_smtp_data = acl_check_data
begin acl
acl_local_deny_exceptions:
  deny
.include {root}/etc/exim4/conf.d/acl/40_exim4-config_check_data
begin routers
everyone:
  driver = accept
  transport = maildir
begin transports
maildir:
  driver = appendfile
  directory = {home}/Maildir
  maildir_format
  user = reader
"""


class Exim:
    """`maildir` receives all mail, and `acl_path` is the installed ACL recipe."""

    def __init__(self, host):
        root = Path(os.environ.get("MAILFILTERTEST_EXIM", "/"))
        self._exim = root / "usr/sbin/exim4"
        if not self._exim.exists():
            skip_missing_dependency("exim4-daemon-heavy")
        self._host = host
        home = host.add_user("reader")
        self.maildir = home / "Maildir"
        host.run("id Debian-exim || useradd --system --user-group --badname Debian-exim")
        host.run(f"chmod 755 {home}; install -d -o Debian-exim -g Debian-exim {home}/spool")
        host.run("install -D -m 644 deploy/exim/mailfilter.acl /etc/exim4/mailfilter.acl")
        if b"Content_Scanning" not in host.run(f"{self._exim} -C /dev/null -bV", status=None).stdout:
            skip_missing_dependency("exim4-daemon-heavy and its libraries")
        host.run(f"ln -sf {self._exim} /usr/local/bin/exim4")
        self.acl_path = host.resolve_path("/etc/exim4/mailfilter.acl")
        config = CONFIG_TEMPLATE.format(deploy=host.checkout / "deploy/exim", home=home, root=root)
        host.run("cat > /etc/exim4/exim4.conf", stdin=config.encode())

    def send(self, raw, recipient="b@example.net", client="-oMa 127.0.0.2"):
        """Send `raw`, wait for delivery, and return the reply code. `client` is Exim's flags for the SMTP client."""
        commands = f"EHLO client.example.org\r\nMAIL FROM:<a@example.org>\r\nRCPT TO:<{recipient}>\r\nDATA\r\n"
        session_input = commands.encode() + re.sub(rb"(?m)^\.", b"..", to_crlf(raw)) + b".\r\nQUIT\r\n"
        command = [self._exim, "-odi", "-bs", *client.split()]
        result = subprocess.run(
            [*self._host.build_login_command("root"), *command], input=session_input, capture_output=True, timeout=60
        )
        reply = re.search(rb"\n354 .*\n(\d{3})", result.stdout)
        assert reply, result
        return int(reply[1])
