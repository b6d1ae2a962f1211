"""deploy/dovecot on Debian 13's Dovecot 2.4, in a chroot without Python, where a fake `mailfilter` logs its arguments.

MAILFILTERTEST_DOVECOT is the output directory of tests/support/unpack-dovecot.sh.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import require_program, require_root, skip_missing_dependency
from tests.support.recipes import DEPLOY_DIRECTORY

ENTER_CHROOT_SCRIPT = """
    mount -t tmpfs tmpfs "$1"; cd "$1"; mkdir upper work root
    mount -t overlay -o "lowerdir=$2,upperdir=upper,workdir=work" overlay root
    mkdir -p root/dev root/run root/usr/local/bin; mkdir -m 1777 root/tmp; cp -r "$3" root/deploy
    touch root/dev/null; mount --bind /dev/null root/dev/null
    exec chroot root /bin/sh -es
"""
SITE_SETUP_SCRIPT = r"""
export PATH=/usr/sbin:/usr/bin:/usr/lib/dovecot
printf '%s:x:%s:%s::/tmp:/bin/sh\n' root 0 0 dovecot 2 2 dovenull 3 3 vmail 500 500 >/etc/passwd
printf '%s:x:%s:%s\n' root 0 '' dovecot 2 '' vmail 500 '' mailfilter-score 501 vmail mailfilter-teach 502 '' >/etc/group
mkdir -p /etc/dovecot/conf.d
cat >/etc/dovecot/dovecot.conf <<'END'
dovecot_config_version = 2.4.0
dovecot_storage_version = 2.4.0
ssl = no
import_environment {
  USER = li@example.net
  HOME = /tmp/home
}
log_path = /tmp/log
stats_writer_socket_path =
mail_driver = maildir
mail_home = /tmp/home
mail_path = /tmp/home/Maildir
mail_uid = vmail
mail_gid = vmail
namespace inbox {
  inbox = yes
  mailbox Papierkorb {
    special_use = \Trash
    auto = create
  }
}
!include_try conf.d/*.conf
END
cat >/usr/local/bin/mailfilter <<'END'
#!/bin/sh
echo "$* in $(/usr/bin/id -Gn)" >>/tmp/calls
[ "$1" = train ] || echo "X-Spam-Flag: YES"
exec /usr/bin/cat
END
chmod 755 /usr/local/bin/mailfilter
install -m 666 /dev/null /tmp/calls
install -m 666 /dev/null /tmp/log
install -d -o vmail /tmp/home
"""


@pytest.fixture
def run_on_debian_13(tmp_path):
    require_root()
    root = Path(os.environ.get("MAILFILTERTEST_DOVECOT", "/nonexistent"))
    if not root.exists():
        skip_missing_dependency("Debian 13's Dovecot, unpacked")

    def run_script(script):
        command = [
            require_program("unshare"),
            "--mount",
            "--net",
            "sh",
            "-ec",
            ENTER_CHROOT_SCRIPT,
            "-",
            tmp_path,
            root,
            DEPLOY_DIRECTORY,
        ]
        result = subprocess.run(
            command, input=SITE_SETUP_SCRIPT + script, capture_output=True, text=True, timeout=60, umask=0o022
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run_script


def test_mail_is_tagged_and_filed_and_moves_trigger_training(run_on_debian_13):
    output = run_on_debian_13(r"""
        /deploy/dovecot/install.sh junk filter teach
        export USER=li@example.net HOME=/tmp/home
        printf 'Subject: hi\n\nbody\n' | chroot --userspec=vmail:vmail / dovecot-lda -k -o mail_access_groups=
        for move in Junk/INBOX INBOX/Junk Junk/Papierkorb; do
            { printf 'a SELECT %s\r\nb MOVE 1 %s\r\n' ${move%/*} ${move#*/}; printf 'c LOGOUT\r\n'; } | imap 2>&1 | cat
        done
        cat /tmp/calls /tmp/log
    """)
    assert output.count("Move completed") == 3 and "Error" not in output, output
    train_call = "train --socket /run/mailfilter/teach.sock --for=li@example.net {} - in vmail mailfilter-teach"
    assert [line for line in output.splitlines() if "--socket" in line] == [
        "filter --socket /run/mailfilter/score.sock --for=li@example.net in mailfilter-score vmail",
        train_call.format("--ham"),
        train_call.format("--spam"),
    ]


def test_moves_by_append_trigger_training(run_on_debian_13):
    output = run_on_debian_13(r"""
        /deploy/dovecot/install.sh junk teach
        export USER=li@example.net HOME=/tmp/home
        printf 'X-Spam-Flag: YES\n\nbody\n' | chroot --userspec=vmail:vmail / dovecot-lda -k -o mail_access_groups=
        for upload in INBOX/Nil Papierkorb/YES Junk/YES INBOX/YES; do
            printf 'a APPEND %s {20+}\r\nX-Spam-Flag: %s\r\n\r\n\r\nb LOGOUT\r\n' ${upload%/*} ${upload#*/} |
                imap 2>&1 | cat
        done
        cat /tmp/calls /tmp/log
    """)
    assert output.count("Append completed") == 4 and "Error" not in output, output
    assert re.findall("--ham|--spam", output) == ["--spam", "--ham"]


def test_recipes_rejected_by_dovecot_are_rolled_back(run_on_debian_13):
    output = run_on_debian_13("""
        cd /deploy/dovecot
        ./install.sh junk
        cp 2.3/*.conf 2.4/
        ./install.sh junk teach || ls /etc/dovecot/conf.d
        doveconf -n
    """)
    assert output.startswith("95-mailfilter-junk.conf\n#") and "mailfilter-junk {" in output
