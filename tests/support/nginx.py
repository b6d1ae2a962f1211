"""A private nginx on loopback with the configuration in deploy/nginx. Only its ports and file paths are changed."""

import subprocess
from contextlib import contextmanager

from tests.support.commands import is_listening, require_program, wait_until
from tests.support.recipes import DEPLOY_DIRECTORY


@contextmanager
def run_nginx(directory, https_port, http_port, web_port):
    """Proxy to `web_port`, with logs in `directory`. Yield the path of the certificate for spam.example.org."""
    key_path = directory / "spam.example.org.key"
    request_arguments = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=spam.example.org".split()
    )
    output_arguments = ["-keyout", key_path, "-out", key_path.with_suffix(".pem")]
    subprocess.run([require_program("openssl"), *request_arguments, *output_arguments], check=True, capture_output=True)
    (directory / "nginx.conf").write_text(_build_nginx_config(directory, https_port, http_port, web_port))
    command = [require_program("nginx"), "-c", directory / "nginx.conf", "-e", directory / "error.log"]
    subprocess.run([*command, "-t"], check=True)
    with subprocess.Popen(command) as nginx:
        try:
            wait_until(lambda: is_listening(https_port))
            yield key_path.with_suffix(".pem")
        finally:
            nginx.terminate()


def _build_nginx_config(directory, https_port, http_port, web_port):
    recipe = (DEPLOY_DIRECTORY / "nginx/mailfilter.conf").read_text()
    replacements = {"listen 443": f"listen 127.0.0.1:{https_port}", "listen 80": f"listen 127.0.0.1:{http_port}"}
    replacements |= {":10030": f":{web_port}"} | dict.fromkeys(
        ("/etc/ssl/certs", "/etc/ssl/private", "/var/log/nginx"), directory
    )
    for old, new in replacements.items():
        recipe = recipe.replace(old, str(new))
    temp_paths = "".join(
        f"{module}_temp_path {directory};" for module in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    return (
        f"daemon off; master_process off; pid {directory}/pid; error_log {directory}/error.log; events {{}}\n"
        f"http {{ {temp_paths} access_log {directory}/default.log;\n{recipe}}}"
    )
