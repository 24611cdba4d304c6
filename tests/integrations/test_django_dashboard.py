"""The dashboard among the example shop's URLs, on real WSGI and ASGI servers."""

import json

import httpx
import pytest

from bullwork import App
from tests.integrations.django_support import SHOP, Project

USERS = """
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client

call_command("migrate", verbosity=0)
for name in ("staff", "customer"):
    client = Client()
    client.force_login(User.objects.create_user(name, password="secret", is_staff=name == "staff"))
    print(client.cookies["sessionid"].value)
"""
STRICT = """
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DATABASES["default"]["ATOMIC_REQUESTS"] = True
MIDDLEWARE.insert(0, "django.middleware.gzip.GZipMiddleware")
MIDDLEWARE.append("django.contrib.auth.middleware.LoginRequiredMiddleware")
LOGGING = {"version": 1, "loggers": {"django.request": {"level": "ERROR"}, "django.security": {"level": "CRITICAL"}}}
"""
FOR_CUSTOMERS = """
urlpatterns.append(path("look/", dashboard_urls(allow=lambda request: request.user.is_authenticated, read_only=True)))
"""


@pytest.mark.parametrize(("version", "interface"), [("5.2", "WSGI"), ("6", "ASGI")])
def test_staff_can_use_it_and_nobody_else(tmp_path, version, interface):
    shop = Project(SHOP, tmp_path, version, STRICT)
    with (shop.path / "mysite/urls.py").open("a") as urls:
        urls.write(FOR_CUSTOMERS)
    staff, customer = shop.script(USERS).split()
    app = App(f"sqlite:///{shop.path}/shop.db")
    with shop.served(interface) as url, httpx.Client(base_url=f"{url}/jobs/", timeout=90, trust_env=False) as client:
        call = {"task": "shop.tasks.confirm_order", "data": {"order_id": 7}}
        assert client.get("").headers["location"] == "/admin/login/?next=/jobs/"
        for session in ("", customer):
            client.cookies["sessionid"] = session
            refused = [client.get(path) for path in ("api/queues", "api/events", "metrics", "static/js/main.js")]
            assert {reply.status_code for reply in [*refused, client.post("api/enqueue", json=call)]} == {403}
        assert client.get("").status_code == 403
        assert client.get(f"{url}/look/").status_code == 200
        assert client.post(f"{url}/look/api/enqueue", json=call).json()["error"] == "read_only"

        client.cookies["sessionid"] = staff
        page = client.get("")
        assert "<title>bullwork" in page.text and "default-src 'none'" in page.headers["content-security-policy"]
        assert client.get(f"{url}/jobs").headers["location"] == "/jobs/"
        script = client.get("static/js/main.js")
        assert script.headers["content-type"].startswith("text/javascript") and "import " in script.text
        assert client.get("static/js/main.js", headers={"if-none-match": script.headers["etag"]}).status_code == 304
        assert client.get("static/nothing.js").status_code == 404
        assert client.get("api/queues", headers={"host": "elsewhere.test"}).status_code == 400

        assert client.post("api/enqueue", json=call, headers={"origin": "http://elsewhere.test"}).status_code == 403
        assert client.post("api/enqueue", data={"task": call["task"]}).status_code == 415
        assert client.post("api/enqueue", json=call | {"data": {}}).status_code == 400
        assert client.post("api/enqueue", json=call, headers={"origin": url}).status_code == 200
        assert [job.data for job in app.queue().jobs("pending")] == [{"order_id": 7}]
        assert "bullwork_" in client.get("metrics").text

        assert next_event(client, app.queue().pause)["type"] == "queue_paused"
        if interface == "ASGI":
            # The stream would last for a minute.
            with client.stream("GET", "api/events") as stream:
                assert "event: ready" in (lines := stream.iter_lines())
                shop.server.signal()
                shop.server.wait(30)
                assert "event: ending" not in lines
    app.close()


def next_event(client, cause):
    """Under WSGI a stream is short, so this opens another as the page does."""
    for _ in range(30):
        with client.stream("GET", "api/events") as stream:
            for line in stream.iter_lines():
                if line == "event: ready":
                    cause()
                elif line.startswith('data: {"'):
                    return json.loads(line.removeprefix("data: "))
    raise AssertionError("No event came.")
