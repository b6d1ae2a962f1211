"""A Host with Postfix and Dovecot at their standard paths and ports, on which tests run `init` and `doctor`.

The calling thread enters a network namespace that has only loopback, so the ports are free and no resolver is
reachable. MAILFILTERTEST_INSTALLED_COMMAND selects an installed `mailfilter` instead of the checkout's.
"""

import contextlib
import fcntl
import json
import os
import signal
import smtplib
import socket
import struct
import subprocess
from email import message_from_bytes

from mailfilter.setup.service import find_daemon_pid
from mailfilter.store.daemon_lock import is_daemon_running
from tests.support.commands import (
    MAILFILTER,
    is_listening,
    require_program,
    require_root,
    skip_missing_dependency,
    wait_until,
)
from tests.support.daemon import to_crlf
from tests.support.host import HOME, Host
from tests.support.postfix import EXTERNAL_CLIENT_ADDRESS, MASTER_CF_TEMPLATE

USER = "b@site.example"
COMMAND = os.environ.get("MAILFILTERTEST_INSTALLED_COMMAND", MAILFILTER)
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

MAIN_CF = f"""\
# The site's own comment.
compatibility_level = 3.6
maillog_file = /var/log/postfix.log
myhostname = mx.site.example
mydestination = localhost
virtual_mailbox_domains = site.example
virtual_transport = lmtp:inet:127.0.0.1:24
default_transport = retry:no outgoing mail
mynetworks = 127.0.0.1/32
smtpd_authorized_xclient_hosts = {EXTERNAL_CLIENT_ADDRESS}
inet_interfaces = 127.0.0.1
inet_protocols = ipv4
alias_maps =
alias_database =
smtp_dns_support_level = disabled
smtpd_peername_lookup = no
in_flow_delay = 0
"""
MASTER_CF = MASTER_CF_TEMPLATE.replace("127.0.0.1:{port}", "smtp") + "showq unix n - n - - showq\n"
DOVECOT_CONF = """\
log_path = /var/log/dovecot.log
protocols = lmtp
listen = 127.0.0.1
ssl = no
postmaster_address = postmaster@site.example
mail_home = /var/lib/vmail/%d/%n
mail_location = maildir:~/Maildir
mail_uid = nobody
mail_gid = nogroup
passdb {
  driver = static
}
userdb {
  driver = static
  args = allow_all_users=yes
}
namespace inbox {
  inbox = yes
}
service lmtp {
  inet_listener lmtp {
    port = 24
  }
}
!include_try conf.d/*.conf
"""


@contextlib.contextmanager
def enter_network_namespace():
    require_root()
    with open("/proc/thread-self/ns/net") as original_namespace:
        try:
            os.unshare(os.CLONE_NEWNET)
        except PermissionError:
            skip_missing_dependency("a network namespace")
        try:
            with socket.socket() as control_socket:
                fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)


@contextlib.contextmanager
def run_mail_server():
    """Yield a MailServer that is configured for site.example, and on which mailfilter is not set up."""
    for program in ("postfix", "dovecot", "sievec"):
        require_program(program)
    with enter_network_namespace(), Host(install=False, command=COMMAND) as host:
        server = MailServer(host)
        try:
            yield server
        finally:
            server.kill_daemon()
            print(server.run("cd /var/log; tail -n 15 postfix.log dovecot.log mailfilter.log", status=None))


class MailServer:
    def __init__(self, host):
        self.host = host
        host.run("rm -rf /var/lib/mailfilter-init /var/spool/postfix/*; install -d -o nobody /var/lib/vmail")
        self.write_file("/etc/resolv.conf", "")
        self.write_file("/etc/postfix/main.cf", MAIN_CF)
        self.write_file("/etc/postfix/master.cf", MASTER_CF)
        self.write_file("/etc/dovecot/dovecot.conf", DOVECOT_CONF)

    def start(self):
        """Start Postfix and Dovecot, each in a process group that is killed when the Host exits."""
        master = self.host.run("postfix post-install create-missing; postconf -h daemon_directory").stdout.decode()
        for command in ([f"{master.strip()}/master", "-d"], ["dovecot", "-F"]):
            process = subprocess.Popen([*self.host.build_login_command("root"), *command], start_new_session=True)
            self.host.exit_stack.callback(_kill_process_group, process)
        wait_until(lambda: is_listening(25) and is_listening(24))

    def write_file(self, path, text):
        file = self.host.resolve_path(path)
        file.unlink(missing_ok=True)
        file.write_text(text)
        file.chmod(0o644)
        os.utime(file, (0, 0))  # Postfix delays reading a configuration file with a very recent mtime

    def read_file(self, path):
        return self.host.resolve_path(path).read_text()

    def run(self, script, **options):
        result = self.host.run(script, **options)
        return (result.stdout + result.stderr).decode()

    def describe_system_files(self):
        """Return the checksum, mode and owner of each file in the directories that `init` changes."""
        paths = "/etc/postfix /etc/dovecot /etc/systemd/system /usr/local/bin/mailfilter"
        return self.run(f"find {paths} -printf '%p %m %u:%g %l\\n' -type f -exec cksum {{}} + | sort")

    def run_doctor(self, flags="", status=0, user="root"):
        """Return the findings, as (check, status, description and remedy)."""
        report = json.loads(self.host.run(f"mailfilter doctor --json {flags}", user, status=status).stdout)
        assert report["healthy"] == (status == 0)
        assert all(bool(item["remedy"]) == (item["status"] != "ok") for item in report["checks"])
        return [(item["check"], item["status"], f"{item['description']} {item['remedy']}") for item in report["checks"]]

    def receive(self, raw, sender="a@example.org", client="198.51.100.20"):
        """Send `raw` to USER from the address `client`, and return the result of `take_delivery`."""
        with smtplib.SMTP("127.0.0.1", 25, "client.example", 60, (EXTERNAL_CLIENT_ADDRESS, 0)) as connection:
            connection.ehlo()
            assert connection.docmd("XCLIENT", f"ADDR={client} NAME=client.example")[0] == 220
            connection.ehlo()
            connection.sendmail(sender, [USER], to_crlf(raw))
        return self.take_delivery()

    def take_delivery(self):
        """Wait for a new message of USER, remove it, and return its folder and the parsed message."""
        maildir = self.host.resolve_path("/var/lib/vmail/site.example/b/Maildir")
        [file] = wait_until(lambda: [*maildir.glob("new/*"), *maildir.glob(".Junk/new/*")])
        self.last_delivery = file.read_bytes()
        file.unlink()
        return "Junk" if ".Junk" in file.parts else "INBOX", message_from_bytes(self.last_delivery)

    def kill_daemon(self):
        """Kill the daemon that `init` started on this Host. It leads its own process group."""
        home = self.host.resolve_path(HOME)
        with contextlib.suppress(OSError):  # it is not running
            os.killpg(find_daemon_pid(home), signal.SIGKILL)
        wait_until(lambda: not is_daemon_running(home))


def _kill_process_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
