"""A private OpenDKIM verifier with default settings, except that it reads one public key from a file, not DNS."""

import subprocess
from contextlib import contextmanager

from tests.support.commands import find_free_port, is_listening, require_program, wait_until


@contextmanager
def run_opendkim(directory, signer):
    """Run OpenDKIM, and yield its address in smtpd_milters syntax."""
    port = find_free_port()
    keys_path, config_path = directory / "keys", directory / "opendkim.conf"
    keys_path.write_bytes(b"key._domainkey.example.org " + signer.dns_record + b"\n")
    config_path.write_text(f"Mode v\nSocket inet:{port}@127.0.0.1\nTestPublicKeys {keys_path}\n")
    with subprocess.Popen([require_program("opendkim"), "-f", "-x", config_path]) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield f"inet:127.0.0.1:{port}"
        finally:
            process.kill()
