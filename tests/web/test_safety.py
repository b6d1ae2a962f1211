"""Sign-in links, cookies, CSRF tokens, the Host check, request limits, and isolation between users."""

import re
import time

import pytest

from mailfilter import Filter
from mailfilter.app.link import create_sign_in_link
from mailfilter.app.preferences import list_preferences
from mailfilter.web import admin
from mailfilter.web.routes import create_application
from tests.support.commands import run_mailfilter, wait_until
from tests.support.daemon import connect
from tests.support.mail import make_message
from tests.web.site import (
    LI,
    MESSAGE_WITH_EXECUTABLE,
    WANG,
    WebClient,
    add_to_quarantine,
    get_quarantined_recipients,
    serve_site,
)


def test_link_renders_page_directly_and_is_reusable(site):
    add_to_quarantine(site.settings, "the invoice")
    link = site.make_sign_in_link(LI)
    for _ in range(2):
        client = WebClient(site.port)
        page = client.get(link)
        assert page.status == 200 and "the invoice" in page.text
        assert link.partition("key=")[2] not in page.html + str(page.headers)
    assert re.search("HttpOnly.*SameSite=lax$", page.headers["Set-Cookie"])
    assert (page.headers["Referrer-Policy"], page.headers["Cache-Control"]) == ("no-referrer", "no-store")
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert client.get("/").headers["Location"] == "/held"


@pytest.mark.parametrize(("user", "hours", "path"), [(LI, 7 * 24, "/held"), (None, 12, "/admin")])
def test_link_and_cookie_expire_together(site, monkeypatch, user, hours, path):
    link, client, now = site.make_sign_in_link(user), site.sign_in(user), time.time()
    for offset, status in ((-60, 200), (60, 403)):
        monkeypatch.setattr(time, "time", lambda offset=offset: now + hours * 3600 + offset)
        assert (client.get(path).status, WebClient(site.port).get(link).status) == (status, status)


def test_invalid_link_token_is_rejected(site):
    client = site.sign_in(LI)
    key, admin_key = (site.make_sign_in_link(user).partition("key=")[2] for user in (LI, None))
    spliced = admin_key.rpartition(".")[0] + "." + key.rpartition(".")[2]
    altered = key[:-1] + chr(ord(key[-1]) + 1)
    for invalid_key in ("", "x", "%ff%00.", key[:-3], altered, spliced, client.csrf_token, *client.cookies.values()):
        page = WebClient(site.port).get(f"/open?key={invalid_key}")
        assert page.status == 403 and "expired or was revoked" in page.text and "Set-Cookie" not in page.headers


def test_links_work_on_every_host_until_revoked(database_setting, tmp_path):
    home_flags = ["--home", tmp_path / "other"] if database_setting else []
    with serve_site() as site:
        link = run_mailfilter(
            "link", "--for", "Li", "--local-domains", "example.org", "--web", "[::]:9", *home_flags
        ).stdout
        assert re.fullmatch(rb"http://\[::1\]:9/open\?key=[\w.-]+\n", link)
        client = WebClient(site.port)
        assert LI in client.get(link.decode().strip()).text
        run_mailfilter("link", "--revoke-all", *home_flags)
        assert client.get("/held").status == client.get(link.decode().strip()).status == 403
        admin_client = site.sign_in()
        assert "Every link is revoked" in admin_client.post("/admin/revoke", {}).text
        assert admin_client.get("/admin").status == 403


def test_link_command_rejects_missing_setting_and_invalid_address():
    assert b"web_url" in run_mailfilter("link", status=1).stderr
    for user in ("", "root"):
        assert not run_mailfilter("link", "--web", "127.0.0.1:9", "--for", user, status=1).stdout


def test_routes_require_cookie_of_matching_role(site):
    id, user_client = add_to_quarantine(site.settings), site.sign_in(LI)
    user_client.cookies["mailfilter-admin"] = user_client.cookies["mailfilter-person"]
    routes = [
        route for route in create_application(Filter())._app.routes if route.path not in ("/", "/open", "/static")
    ]
    assert len(routes) > 10
    for route in routes:
        for client in [WebClient(site.port), *[user_client] * route.path.startswith("/admin")]:
            path = route.path.format(id=id)
            if "GET" in route.methods:
                assert client.get(path).status == 403, path
            if "POST" in route.methods:
                assert client.post(path, {"id": id, "action": "delete"}).status == 403, path
    assert id in get_quarantined_recipients(site.settings)


def test_actions_require_same_origin_post_with_own_csrf_token(site):
    form = {"id": add_to_quarantine(site.settings), "action": "delete"}
    li, wang = site.sign_in(LI), site.sign_in(WANG)
    assert li.get(f"/held?id={form['id']}&action=delete&token={li.csrf_token}").status == 200
    for token in ("", "é", wang.csrf_token, site.sign_in().csrf_token):
        assert li.post("/held", form | {"token": token}).status == 403
    assert li.post("/held", form, Origin="https://elsewhere.example").status == 403
    assert li.post("/held", form, Sec_Fetch_Site="same-site").status == 403
    assert get_quarantined_recipients(site.settings)
    assert "Deleted 1 message." in li.post("/held", form, Origin="null", Sec_Fetch_Site="same-origin").text
    li.post("/sign-out", {})
    assert li.get("/held").status == 403


def test_user_accesses_only_own_copies(site, hop):
    raw = make_message(headers=f"Cc: {WANG}\nReceived: by mx for <{WANG}>\n").replace(b"b@example.net", WANG.encode())
    shared_id = add_to_quarantine(site.settings, "", "Li@Example.org", WANG, raw=raw)
    other_ids = [add_to_quarantine(site.settings, "private", address) for address in (WANG, "li+shop@example.org")]
    li = site.sign_in(LI)
    assert li.get("/held").ids == li.get(f"/held?recipient={WANG}").ids == [shared_id]
    for page in (li.get("/held"), li.get(f"/held/{shared_id}")):
        assert page.status == 200 and "wang" not in page.html
    not_found_pages = [li.get(f"/held/{id}") for id in (*other_ids, "0" * 12)]
    assert {(page.status, page.text) for page in not_found_pages} == {(404, not_found_pages[-1].text)}
    for action in ("release", "delete"):
        page = li.post("/held", {"id": other_ids, "action": action, "copy": WANG.encode().hex()})
        assert "No longer quarantined" in page.text and "private" not in page.html
    assert li.post("/held", {"id": shared_id, "action": "spam"}).status == 400
    assert "wang" not in li.post("/held", {"id": shared_id, "action": "release"}).html
    assert [entry.recipients for entry in hop.messages] == [["Li@Example.org"]]
    assert get_quarantined_recipients(site.settings) == {
        shared_id: [WANG],
        other_ids[0]: [WANG],
        other_ids[1]: ["li+shop@example.org"],
    }


def test_user_lists_and_removes_only_own_preferences(site):
    for user, sender in ((LI, b"news"), (WANG, b"news"), (WANG, b"club")):
        raw = make_message(user).replace(b"a@example.org", sender + b"@sender.example")
        Filter(settings=site.settings).submit(raw, spam=False, person=user)
    li, alias, senders = (
        site.sign_in(LI),
        site.sign_in("li+x@example.org"),
        ["news@sender.example", "club@sender.example"],
    )
    assert "sender.example" not in alias.post("/preferences", {"sender": senders}).text
    assert re.findall(r"\w+@sender.example", li.get("/preferences").text) == senders[:1]
    assert "Removed 1 preference." in li.post("/preferences", {"sender": senders}).text
    assert [entry.user for entry in list_preferences(site.settings)] == [WANG, WANG]


def test_dangerous_attachment_release_requires_admin(site, hop):
    id, li = add_to_quarantine(site.settings, raw=MESSAGE_WITH_EXECUTABLE), site.sign_in(LI)
    assert 'value="release"' not in li.get(f"/held/{id}").html
    assert "only the admin can release" in li.post("/held", {"id": id, "action": "release"}).text
    assert not hop.messages
    assert "Released 1" in site.sign_in().post("/admin/quarantine", {"id": id, "action": "release"}).text


def test_pages_escape_mail_text(site):
    markup = '"><img src=x>'
    raw = (
        f"From: {markup}\nSubject: {markup}\u202e {{{{ 7*7 }}}}\nContent-Type: text/html; charset=utf-8\n\n"
        '&lt;img src=x&gt; <a href="https://lure.example/a">your bank</a><script src=//lure.example/s></script>'
    ).encode()
    id, li, admin_client = add_to_quarantine(site.settings, "", LI, markup, raw=raw), site.sign_in(LI), site.sign_in()
    pages = [
        li.get("/held"),
        li.get(f"/held/{id}"),
        admin_client.get("/admin/quarantine"),
        admin_client.get(f"/admin/quarantine/{id}"),
    ]
    for page in (*pages, admin_client.post("/admin/try", {"text": raw, "recipient": markup})):
        assert markup in page.text and "{{ 7*7 }}" in page.text
        assert "<img" not in page.html and "\u202e" not in page.html
        assert all(re.match("/[a-z]|#", target) for target in re.findall('(?:href|src|action)="([^"]*)', page.html))
    assert "your bank → https://lure.example/a" in pages[1].text


@pytest.mark.parametrize("forwarded_prefix", ["/spam", ""])
def test_pages_work_behind_tls_proxy_with_path_prefix(forwarded_prefix):
    with serve_site(web_url="https://Mail.example.org:8443/spam/") as site:
        add_to_quarantine(site.settings)
        client, link = WebClient(site.port, Host="mail.example.org:8443"), site.make_sign_in_link(LI)
        assert link.startswith("https://Mail.example.org:8443/spam/open?")
        page = client.get(link.replace("/spam", forwarded_prefix))
        assert re.search("Path=/spam;.*Secure", page.headers["Set-Cookie"])
        for target in set(re.findall('(?:href|src)="([^#"]+)', page.html)):
            assert target.startswith("/spam/") and client.get(target.replace("/spam", forwarded_prefix)).status == 200
        for host in ("other.example", "mail.example.org.other.example", "x@mail.example.org", "[", ""):
            assert client.get("/held", Host=host).status == 400


async def test_peer_outside_loopback_and_networks_is_rejected(site):
    async def send(event):
        statuses.append(event.get("status"))

    for peer, status in (("192.0.2.1", 403), ("127.0.0.1", 404)):
        statuses = []
        scope = {"type": "http", "method": "GET", "path": "/none", "headers": [(b"host", b"localhost")]}
        await create_application(Filter())(scope | {"client": (peer, 1), "query_string": b""}, None, send)
        assert statuses[0] == status


def test_oversized_and_malformed_requests_get_error_status(site):
    admin_client = site.sign_in()
    assert admin_client.get("/admin/try", "POST", Content_Length=str(15 << 20)).status == 413
    assert admin_client.get("/admin/quarantine", "POST", Content_Length=str(1 << 20)).status == 413
    assert admin_client.get("/admin/try", "POST", Transfer_Encoding="chunked").status == 411
    assert (
        admin_client.get("/admin/try", "POST", b"--b\r\n\0", Content_Type="multipart/form-data; boundary=b").status
        == 400
    )
    assert admin_client.post("/admin/quarantine", {"id": ["a"] * 600, "action": "delete"}).status == 400
    assert admin_client.post("/admin/try", {"carried": "é"}).status == 400
    assert (
        admin_client.get("/admin/history?after=x").status
        == admin_client.get("/admin/history?subject=" + "a+" * 300).status
        == 400
    )
    assert admin_client.get("/admin/quarantine?sender=%00%ff&days=x").status == 200
    assert admin_client.get("/static/../routes.py").status == admin_client.get("/admin/quarantine/%00").status == 404


@pytest.mark.parametrize("previous_request", [b"", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_incomplete_request_times_out(site, monkeypatch, previous_request):
    monkeypatch.setattr("mailfilter.web.serve.HEADER_READ_TIMEOUT", 0.3 if previous_request else 0.01)
    with connect(site.port) as client:
        client.sendall(previous_request)
        assert not previous_request or client.recv(12) == b"HTTP/1.1 403"
        client.sendall(b"GET / HT" if previous_request else b"")
        while client.recv(10_000):  # raises if the connection stays open
            pass


def test_unhandled_exception_leaks_neither_token_nor_exception_text(site, monkeypatch, capfd):
    link = create_sign_in_link(site.settings)
    monkeypatch.setattr(admin, "get_status", lambda _: {}["some mail text"])
    page = WebClient(site.port).get(link)
    log_text = wait_until(lambda: "".join(capfd.readouterr()))
    assert page.status == 500 and "unexpected KeyError" in log_text
    assert not re.search("mail text|key=", log_text + page.html)


def test_storage_error_hides_path_from_user(site, home):
    add_to_quarantine(site.settings)
    li, admin_client = site.sign_in(LI), site.sign_in()
    (home / "quarantine.sqlite").write_bytes(b"damaged" * 999)
    assert "cannot be reached" in li.get("/held").text and str(home) not in li.get("/held").text
    assert (
        "Needs attention" in admin_client.get("/admin").text and str(home) in admin_client.get("/admin/quarantine").text
    )


def test_damaged_trash_blocks_delete_but_not_release(site, home):
    id, li = add_to_quarantine(site.settings), site.sign_in(LI)
    (home / "trash.sqlite").write_bytes(b"damaged" * 999)
    page = li.post("/held", {"id": id, "action": "delete"})
    assert "still quarantined" in page.text and page.ids == [id] and str(home) not in page.text
    assert "Released 1 message" in li.post("/held", {"id": id, "action": "release"}).text
