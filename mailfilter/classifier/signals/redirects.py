"""Decodes the destination of a redirector's or a security gateway's URL. Never raises, and makes no network request."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from mailfilter.message.mime.transfer import decode_base64


class Destination(NamedTuple):
    """`url` is "" if it cannot be decoded. If `is_hint`, the wrapper does not act on `url`, so anyone can alter it."""

    url: str
    is_hint: bool = False


_UNDECODABLE = Destination("", is_hint=True)
_WEB_URL_PATTERN = re.compile(r"(?i)https?:|//")
_EMBEDDED_URL_PATTERN = re.compile(r"https?:/[^&;]*?(?=[&;]|__|$)", re.I)
_GOOGLE_DOMAIN_PATTERN = re.compile(r"google\.(?:com|cat|(?:com?\.)?[a-z]{2})")
# By registrable domain: a pattern for the redirecting paths, and the query parameters that hold the destination.
_QUERY_REDIRECTORS = {
    "google.com": (r"/(?:url|translate|website)$", ("q", "url", "u")),
    "googleweblight.com": ("/", ("lite_url", "u")),
    "googleadservices.com": ("/pagead/aclk$", ("adurl",)),
    "youtube.com": ("/redirect$", ("q",)),
    "facebook.com": (r"/l\.php$", ("u",)),
}
# The rest of the path is the destination, without its scheme.
_PATH_REDIRECTORS = {"google.com": r"/amp/(?:s/)?", "ampproject.org": r"/[cv]/(?:s/)?"}
# These gateways look the destination up by an ID, and name its domain only for the reader.
_HINT_PARAMETERS = {"mimecast": "domain", "sophos": "d"}
_GATEWAY_PARAMETERS = ("url", "u", "a")


def decode_redirect(host_name: str, domain: str, rest: str, *, is_gateway: bool) -> Destination | None:
    """Return where a URL leads, or None if it is no known wrapper. `rest` is its part after the authority."""
    if is_gateway:
        return _decode_gateway_url(domain, rest)
    if host_name.endswith(".translate.goog"):  # a dot is written as a hyphen, and a hyphen is doubled
        label = host_name.removesuffix(".translate.goog")
        return Destination("//" + "-".join([piece.replace("-", ".") for piece in label.split("--")]))
    if domain.startswith("google.") and _GOOGLE_DOMAIN_PATTERN.fullmatch(domain):
        domain = "google.com"
    elif host_name.endswith(".cdn.ampproject.org"):
        domain = "ampproject.org"
    if domain in _PATH_REDIRECTORS and (prefix := re.match(_PATH_REDIRECTORS[domain], rest)):
        return _make_destination(unquote(rest[prefix.end() :]))
    if domain in _QUERY_REDIRECTORS:
        path_pattern, names = _QUERY_REDIRECTORS[domain]
        if re.match(path_pattern, rest.partition("?")[0]):
            # Google resolves a relative destination against its own host.
            values = [re.sub("^/?(?=amp/)", "//google.com/", value) for value in _list_query_values(rest, names)]
            # Beside a URL, Google's q holds the search terms.
            return _select_destination([value for value in values if _WEB_URL_PATTERN.match(value)] or values)
    return None


def _decode_gateway_url(domain: str, rest: str) -> Destination:
    if domain == "sophos.com" and (values := _list_query_values(rest, ("u",))):
        encoded = values[0].translate(str.maketrans(" -_", "++/")).encode()
        if _WEB_URL_PATTERN.match(url := decode_base64(encoded).decode(errors="replace")):
            return Destination(url, is_hint=len(values) > 1)
    for vendor, name in _HINT_PARAMETERS.items():
        if domain.startswith(vendor):
            return _select_destination(_list_query_values(rest, (name,)))._replace(is_hint=True)
    if rest.startswith("/v2/url?"):  # Proofpoint writes - for % and _ for /.
        rest = re.sub("-(?=[0-9A-F]{2})", "%", rest).replace("_", "/")
    path = rest.partition("?")[0]
    if embedded := _EMBEDDED_URL_PATTERN.search(unquote(path)):
        # The destination's own query follows, and may hold another redirect.
        return Destination(unquote(path)[embedded.start() :].partition("__")[0] + rest[len(path) :].partition("__")[0])
    if urls := [value for value in _list_query_values(rest, _GATEWAY_PARAMETERS) if _WEB_URL_PATTERN.match(value)]:
        return _select_destination(urls)
    embedded = _EMBEDDED_URL_PATTERN.search(unquote(rest))
    return Destination(embedded[0], is_hint=True) if embedded else _UNDECODABLE


def _list_query_values(rest: str, names: tuple[str, ...]) -> list[str]:
    return [value for name, value in parse_qsl(rest.partition("#")[0].partition("?")[2]) if name in names]


def _select_destination(values: list[str]) -> Destination:
    """Return the first of `values`. If they differ it is only a hint, because the wrapper may follow another."""
    destination = _make_destination(values[0]) if values else _UNDECODABLE
    return destination._replace(is_hint=True) if len(set(values)) > 1 else destination


def _make_destination(value: str) -> Destination:
    if _WEB_URL_PATTERN.match(value):
        return Destination(value)
    return Destination(f"//{value}") if re.match(r"[^\s/.]++\.[^\s/]++(?:/|$)", value) else _UNDECODABLE
