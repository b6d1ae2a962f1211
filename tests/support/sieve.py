"""Dovecot on a Host, with LMTP and the recipes of deploy/dovecot."""

import shlex
import signal
import smtplib
import subprocess

from tests.support.commands import find_free_port, require_program, skip_missing_dependency, wait_until
from tests.support.daemon import to_crlf
from tests.support.dovecot import Dovecot

CONFIG_TEMPLATE = """
protocols = imap lmtp
postmaster_address = postmaster@example.net
service lmtp {{
  inet_listener lmtp {{
    port = {port}
  }}
}}
namespace inbox {{
  mailbox Trash {{
    special_use = \\Trash
    auto = create
  }}
  mailbox Papierkorb {{
    special_use = \\Trash
  }}
}}
!include_try /etc/dovecot/conf.d/*.conf
"""


class SieveDovecot(Dovecot):
    """A Dovecot that uses the files that deploy/dovecot/install.sh installed before it starts."""

    def __init__(self, host):
        require_program("sievec")
        if not all(host.resolve_path(f"/usr/lib/dovecot/{name}").exists() for name in ("imap", "lmtp")):
            skip_missing_dependency("Dovecot's IMAP and LMTP servers")
        self.lmtp_port = find_free_port()
        super().__init__(CONFIG_TEMPLATE.format(port=self.lmtp_port))
        launcher = self.root / "launch"
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*host.nsenter_command, self._dovecot])} "$@"\n')
        launcher.chmod(0o755)
        self._dovecot = launcher

    def __exit__(self, *exc_info):
        if exc_info[0]:
            print(self.read_log()[-5000:])
        super().__exit__(*exc_info)

    def reload(self):
        """Send SIGHUP, and wait until new connections use the new configuration."""
        reload_count = self.read_log().count("SIGHUP received")
        self._process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.read_log().count("SIGHUP received") > reload_count)
        subprocess.run(
            [require_program("doveadm"), "-c", self.config_path, "service", "status"], check=True, capture_output=True
        )

    def deliver(self, raw, *users, port=None):
        with smtplib.LMTP("127.0.0.1", port or self.lmtp_port, "client.example.org") as client:
            assert not client.sendmail("a@example.org", users, to_crlf(raw), ["BODY=8BITMIME"])

    def fetch_messages(self, user, folder):
        """Return the messages in `folder` without marking them as read."""
        with self.open_client(user) as client:
            client.select_folder(folder, readonly=True)
            return [parts[b"BODY[]"] for _, parts in sorted(client.fetch(client.search(), "BODY.PEEK[]").items())]

    def move_last_message(self, user, source, target):
        with self.open_client(user) as client:
            if not client.folder_exists(target):
                client.create_folder(target)
            client.select_folder(source)
            client.move(client.search()[-1:], target)
