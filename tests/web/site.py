"""The real web server, run in a thread of the test process, and an HTTP client that stores cookies."""

import email.policy
import http.client
import re
import socket
import threading
from contextlib import closing, contextmanager
from html import unescape
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from mailfilter.app.link import create_sign_in_link
from mailfilter.config.loading import load_settings
from mailfilter.delivery.records import summarize_header
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.web.serve import create_web_server
from tests.support.mail import make_message

LI, WANG = "li@example.org", "wang@example.org"
MESSAGE_WITH_EXECUTABLE = (
    b"From: a@parcels.example\nSubject: Your parcel\nContent-Type: multipart/mixed; boundary=b\n\n--b\n\nOpen it.\n"
    b'--b\nContent-Type: application/octet-stream; name="label.pdf.exe"\n\ntext\n--b--\n'
)


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    html: str

    @property
    def text(self):
        return " ".join(unescape(re.sub(r"<[^>]*>", " ", self.html)).split())

    @property
    def ids(self):
        return re.findall(r'name="id" value="(\w+)"', self.html)


class WebClient:
    def __init__(self, port, **headers):
        self.port, self.headers, self.cookies, self.csrf_token = port, headers, {}, ""

    def get(self, url, method="GET", body=None, **headers):
        parts = urlsplit(url)
        headers = {name.replace("_", "-"): value for name, value in (self.headers | headers).items()}
        headers["Cookie"] = "; ".join(map("=".join, self.cookies.items()))
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, f"{parts.path}?{parts.query}", body, headers)
            raw_response = connection.getresponse()
            response = HttpResponse(raw_response.status, raw_response.headers, raw_response.read().decode())
        self.cookies |= dict(
            cookie.split(";")[0].split("=", 1) for cookie in response.headers.get_all("Set-Cookie", ())
        )
        self.csrf_token = next(iter(re.findall(r'name="token" value="([^"]+)"', response.html)), self.csrf_token)
        return response

    def post(self, url, form, **headers):
        body = urlencode({"token": self.csrf_token} | form, doseq=True)
        return self.get(url, "POST", body, Content_Type="application/x-www-form-urlencoded", **headers)


class Site(NamedTuple):
    settings: object
    port: int

    def make_sign_in_link(self, user=None):
        return create_sign_in_link(self.settings, user)

    def sign_in(self, user=None, **headers):
        """Return a WebClient that is signed in as `user`, or as the admin if `user` is None."""
        client = WebClient(self.port, **headers)
        assert client.get(self.make_sign_in_link(user)).status == 200
        return client


@contextmanager
def serve_site(**flags):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        settings = load_settings(flags={"web": f"127.0.0.1:{port}", "local_domains": "example.org"} | flags)
        server = create_web_server(settings)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Site(settings, port)
        finally:
            server.should_exit = True
            thread.join()


def add_to_quarantine(settings, subject="note", *recipients, score=9.0, raw=None, **overrides):
    raw = raw or make_message(f"about {subject}", subject)
    envelope = b"bounce@sender.example", [address.encode() for address in recipients or [LI]]
    return Quarantine(settings).add(raw, *envelope, score=score, **summarize_header(raw)._asdict() | overrides)


def get_quarantined_recipients(settings):
    return {
        entry.id: [address.decode() for address in entry.recipients] for entry in Quarantine(settings).iter_messages()
    }


def parse_email(raw):
    return email.message_from_bytes(raw, policy=email.policy.default)


def get_body(raw, subtype="plain"):
    return parse_email(raw).get_body([subtype]).get_content()


def extract_link(raw):
    [link] = re.findall(r"https?://\S+", get_body(raw))
    return link
