"""Several addresses in one browser, and requests for a new link."""

from mailfilter import Filter
from mailfilter.app import link_requests
from mailfilter.app.link_requests import LinkRateLimiter
from mailfilter.config.loading import load_settings
from mailfilter.web import sessions
from tests.support.commands import wait_until
from tests.web.site import LI, WANG, WebClient, add_to_quarantine, extract_link


def test_account_parameter_selects_only_signed_in_address(site):
    li_id, wang_id = (add_to_quarantine(site.settings, "note", address) for address in (LI, WANG))
    client, wang_query = site.sign_in(LI), f"?account={sessions.compute_account_key(WANG)}"
    assert (client.get(f"/held{wang_query}").status, client.get(f"/held/{wang_id}").status) == (403, 404)
    client.get(site.make_sign_in_link(WANG))
    assert (client.get("/held").ids, client.get(f"/held{wang_query}").ids) == ([li_id], [wang_id])
    assert client.get(f"/held/{wang_id}").status == 200
    assert "Deleted 1 message." in client.post("/held", {"id": wang_id, "action": "delete"}).text
    client.post("/sign-out", {})
    assert client.get("/held").status == client.get(f"/held{wang_query}").status == 403


def test_address_count_is_limited(site, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_ADDRESS_COUNT", 2)
    client, addresses = WebClient(site.port), [LI, WANG, "zhao@example.org"]
    for address in addresses:
        client.get(site.make_sign_in_link(address))
    statuses = [client.get(f"/held?account={sessions.compute_account_key(address)}").status for address in addresses]
    assert statuses == [200, 403, 200]


def test_link_request_has_same_response_for_any_address(site, hop):
    addresses = ["", "a@other.example", "a%b@example.org", f"{LI}\r\nBcc: {WANG}", "root\0", "ｌｉ＠example。org"]
    client = WebClient(site.port)
    assert client.post("/open", {"address": WANG}, Sec_Fetch_Site="cross-site").status == 403
    pages = [client.post("/open", {"address": address}) for address in addresses]
    assert {(page.status, page.html) for page in pages} == {(200, pages[0].html)}
    [message] = wait_until(lambda: hop.messages)
    assert message.recipients == [LI] and message.commands[0].startswith(b"MAIL FROM:<>")
    assert Filter(settings=site.settings).decide(message.raw).reason == "released"
    assert LI in client.get(extract_link(message.raw)).text and client.get("/admin").status == 403


def test_link_requests_are_limited_per_user_and_site(monkeypatch):
    monkeypatch.setattr(link_requests, "MAX_SITE_REQUEST_COUNT", 4)
    limiter = LinkRateLimiter(load_settings(flags={"local_domains": "example.org"}))
    addresses = [LI, "li+1@example.org", "a@other.example", "LI", "li+2@example.org", WANG, "zhao@example.org"]
    assert [limiter.admit_request(address, 0) for address in addresses] == [LI, addresses[1], "", LI, "", WANG, ""]
    assert [limiter.admit_request(LI, now) for now in (3599, 3600)] == ["", LI]
