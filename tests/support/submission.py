"""SASL logins for the private Postfix, which a private Dovecot authenticates. Requires root."""

import smtplib
from contextlib import contextmanager

from tests.support.commands import find_free_port, is_listening, wait_until
from tests.support.daemon import to_crlf
from tests.support.dovecot import PASSWORD, Dovecot


@contextmanager
def run_sasl_server(*logins):
    """Yield the main.cf settings with which Postfix accepts `logins`."""
    port = find_free_port()
    with Dovecot(f"service auth {{\n  inet_listener {{\n    port = {port}\n  }}\n}}\n") as dovecot:
        for login in logins:
            dovecot.add_user(login)
        wait_until(lambda: is_listening(port))
        yield [
            "smtpd_sasl_auth_enable = yes",
            "smtpd_sasl_type = dovecot",
            f"smtpd_sasl_path = inet:127.0.0.1:{port}",
        ]


def submit_message(postfix, login, raw, recipients):
    """Send `raw` from an external client that logs in as `login`, and return the code of the last reply."""
    with postfix.connect() as client:
        client.login(login, PASSWORD)
        try:
            assert not client.sendmail(login, recipients, to_crlf(raw), ["BODY=8BITMIME"])
        except smtplib.SMTPDataError as error:
            return error.smtp_code
    return 250
