"""Authentication, Host, Origin, the security headers, and mounting."""

import re

import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse
from starlette.routing import Mount

from bullwork import InvalidOption
from bullwork.dashboard import BasicAuth, Dashboard
from bullwork.dashboard.application import ACTIONS, READS

pytestmark = pytest.mark.parametrize("url", ["memory"], indirect=True)

# An address reserved for documentation. Only the ASGI scope ever sees it.
STRANGER = "192.0.2.7"
EVERY_GET = ["/", "/static/js/main.js", "/metrics", *READS]


def test_the_choice_of_authentication_is_explicit(app):
    for options in ({}, {"auth": None}, {"auth": False}, {"auth": "a password"}):
        with pytest.raises(InvalidOption, match="Say who may use"):
            Dashboard(app, **options)
    for password in (None, "", " "):
        with pytest.raises(InvalidOption, match="password"):
            BasicAuth("admin", password)


async def test_a_password_guards_every_path(app, connect):
    dashboard = Dashboard(app, auth=BasicAuth("admin", "pä:ss"))
    for auth in (None, ("admin", "wrong"), ("other", "pä:ss")):
        client = connect(dashboard, auth=auth)
        replies = [await client.get(path) for path in EVERY_GET] + [await client.post(path) for path in ACTIONS]
        assert {reply.status_code for reply in replies} == {401}
        assert replies[0].headers["www-authenticate"].startswith("Basic ")
    assert (await connect(dashboard).get("/", headers={b"authorization": b"Basic \xff"})).status_code == 401
    assert (await connect(dashboard, STRANGER, auth=("admin", "pä:ss")).get("/api/queues")).status_code == 200


async def test_a_function_must_say_true(app, connect):
    async def by_cookie(request):
        return request.cookies.get("staff") == "yes"

    def raises(request):
        raise HTTPException(307, headers={"location": "/login"})

    for auth, status in [
        (by_cookie, 200),
        (lambda request: by_cookie(request), 200),
        (lambda request: True, 200),
        (lambda request: False, 403),
        (lambda request: RedirectResponse("/login"), 403),
        (raises, 307),
    ]:
        client = connect(Dashboard(app, auth=auth), cookies={"staff": "yes"})
        assert (await client.get("/api/meta")).status_code == status
    assert (await connect(Dashboard(app, auth=by_cookie)).get("/")).status_code == 403


async def test_loopback_means_this_machine_and_no_proxy(app, connect):
    dashboard = Dashboard(app, auth="loopback")
    for address, status in [("127.0.0.1", 200), ("::1", 200), ("::ffff:127.0.0.1", 200), (STRANGER, 403)]:
        assert (await connect(dashboard, address).get("/")).status_code == status
    for name in ("x-forwarded-for", "forwarded", "x-real-ip"):
        assert (await connect(dashboard).get("/", headers={name: "127.0.0.1"})).status_code == 403
    assert (await connect(Dashboard(app, auth="upstream"), STRANGER).get("/")).status_code == 200


async def test_host(app, connect):
    client = connect(Dashboard(app, auth="loopback", allowed_hosts=[" https://Jobs.Example.com/ ", "*.corp.test"]))
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:9", "[::1]:5555", "jobs.example.com:443", "a.corp.test"):
        assert (await client.get("/", headers={"host": host})).status_code == 200, host
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "notcorp.test", "", "["):
        reply = await client.get("/api/meta", headers={"host": host})
        assert (reply.status_code, reply.json()["error"]) == (400, "host"), host


async def test_origin(app, tasks, connect):
    client = connect(Dashboard(app, auth="loopback"))
    body = {"task": "add", "data": {"x": 1, "y": 2}}
    for headers in [
        {"origin": "https://other.test"},
        {"origin": "http://localhost:5556"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site", "origin": "http://localhost:5555"},
    ]:
        assert (await client.post("/api/enqueue", json=body, headers=headers)).status_code == 403
        assert (await client.get("/api/queues", headers=headers)).status_code == 403
    assert (await app.queue().acounts())["pending"] == 0
    assert (await client.get("/", headers={"sec-fetch-site": "cross-site"})).status_code == 200
    behind_a_proxy = {"sec-fetch-site": "same-origin", "origin": "https://jobs.example.com"}
    for headers in ({}, {"origin": "http://localhost:5555"}, behind_a_proxy):
        assert (await client.post("/api/enqueue", json=body, headers=headers)).status_code == 200


async def test_websockets_are_refused_before_any_route(app):
    sent = []

    async def send(message):
        sent.append(message["type"])

    scope = {"type": "websocket", "path": "/static/logo.svg", "headers": []}
    await Dashboard(app, auth="upstream")(scope, None, send)
    assert sent == ["websocket.close"]


async def test_every_reply_has_the_policy(app, connect):
    client = connect(Dashboard(app, auth="loopback"))
    for path in ("/", "/static/logo.svg", "/api/meta", "/api/job", "/nothing", "/static/%2e%2e/guard.py"):
        reply = await client.get(path)
        policy = reply.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert reply.headers["x-content-type-options"] == "nosniff"
    assert reply.status_code == 404
    assert (await client.get("/api/meta")).headers["cache-control"] == "no-store"
    assert "MIT" in (await client.get("/static/vendor/uplot/LICENSE")).text


async def test_it_mounts_under_any_path(app, connect):
    mounted = Mount("/ops", routes=[Mount("/jobs", Dashboard(app, auth="loopback"))])
    client = connect(Starlette(routes=[mounted]), follow_redirects=True)
    page = await client.get("/ops/jobs", headers={"sec-fetch-site": "cross-site"})
    assert (page.status_code, page.url.path) == (200, "/ops/jobs/")
    for address in re.findall(r'(?:href|src)="([^#"]+)"', page.text):
        assert (await client.get(page.url.join(address))).url.path == f"/ops/jobs/{address}"
        assert (await client.get(page.url.join(address))).status_code == 200
    assert (await client.get("/ops/jobs/api/job?id=x")).json()["error"] == "not_found"
    assert (await client.get("/ops/jobs/api/queues", headers={"origin": "https://other.test"})).status_code == 403
