"""Runs the configuration in deploy/nginx in real nginx."""

import http.client
import ssl
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

from tests.support.commands import find_free_port
from tests.support.nginx import run_nginx
from tests.web.site import LI, serve_site


def test_nginx_config_proxies_pages_and_logs_no_token(tmp_path):
    https_port, http_port = find_free_port(), find_free_port()

    def get(link, tls=True):
        options = (http.client.HTTPSConnection, https_port, {"context": tls_context}) if tls else None
        connection_class, port, extra = options or (http.client.HTTPConnection, http_port, {})
        with closing(connection_class("127.0.0.1", port, timeout=30, **extra)) as connection:
            connection.request("GET", "{0.path}?{0.query}".format(urlsplit(link)), None, {"Host": "spam.example.org"})
            return connection.getresponse()

    with ExitStack() as stack:
        with serve_site(web_url="https://spam.example.org") as site:
            certificate_path = stack.enter_context(run_nginx(tmp_path, https_port, http_port, site.port))
            tls_context = ssl.create_default_context(cafile=certificate_path)
            tls_context.check_hostname = False
            link = site.make_sign_in_link(LI)
            response = get(link)
            assert response.status == 200 and "Secure" in response.headers["Set-Cookie"]
            assert get(link, tls=False).headers["Location"] == link
        assert get(link).status == 502
    log_text = "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert '"GET /open" 502' in log_text and "key=" not in log_text
