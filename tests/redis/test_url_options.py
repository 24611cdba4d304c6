"""redis-py's own options and credential providers, in a URL."""

import asyncio
import inspect
import sys

import pytest
import redis

from bullwork import BrokerUnavailable, InvalidOption
from bullwork.brokers.redis.client.client import RETRY_WINDOW
from bullwork.errors import BrokerRefused
from tests.support.processes import Process
from tests.support.servers import RedisServer

PROVIDER = """
import pathlib, redis

class FromFile(redis.CredentialProvider):
    def get_credentials(self):
        return "default", pathlib.Path(__file__).with_name("token").read_text()

    async def get_credentials_async(self):
        return self.get_credentials()

provider = FromFile()
"""

PROGRAM = """
import asyncio, sys, bullwork

app = bullwork.App("sqlite:///jobs.db", results=sys.argv[1])

@app.task(executor="process")
def parent() -> str:
    return child.delay().id

@app.task
def child() -> str:
    return "reached"

if __name__ == "__main__":
    job = parent.delay()
    asyncio.run(app.worker(burst=True).run())
    print(app.job(job.get(20)).get(20))
"""


@pytest.fixture
def guarded(tmp_path, monkeypatch, namespace):
    (tmp_path / f"{namespace}.py").write_text(PROVIDER)
    (tmp_path / "token").write_text("first")
    monkeypatch.syspath_prepend(tmp_path)
    with RedisServer("--requirepass", "first") as server:
        server.url += f"?credential_provider={namespace}:provider"
        yield server


async def test_a_url_that_is_shared_with_other_code(redis_server, app_at, assert_works, namespace):
    options = (
        f"client_name={namespace}&socket_timeout=9.5&socket_connect_timeout=8&socket_keepalive=False"
        "&socket_read_size=4096&health_check_interval=1&retry_on_timeout=True&max_connections=1"
        "&decode_responses=True&protocol=3"
    )
    await assert_works(app_at(f"{redis_server.url}?{options}"))
    with redis_server.client() as client:
        assert namespace in [each["name"] for each in client.client_list()]


async def test_tls_options(tls, app_at, assert_works):
    cert, key, ca = tls.certificate
    url = f"rediss://localhost:{tls.tls_port}?ssl_ca_certs={ca}&ssl_certfile={cert}&ssl_keyfile={key}"
    await assert_works(app_at(url + "&ssl_min_version=771&ssl_ciphers=HIGH"))
    app = app_at(url + "&ssl_exclude_verify_flags=[VERIFY_X509_STRICT]")
    if "ssl_exclude_verify_flags" in inspect.signature(redis.SSLConnection).parameters:
        await assert_works(app)
    else:
        with pytest.raises(InvalidOption, match=f"redis-py {redis.__version__}"):
            app.send("work")


async def test_the_servers_name_is_checked_unless_told_not_to(tls, app_at):
    cert, key, ca = tls.certificate
    # This is 127.0.0.1, in a spelling that the certificate does not have.
    url = f"rediss://127.1:{tls.tls_port}?ssl_ca_certs={ca}&ssl_certfile={cert}&ssl_keyfile={key}"
    with pytest.raises(BrokerRefused, match="certificate"):
        app_at(url).send("work")
    with pytest.raises(BrokerRefused, match="certificate"):
        await app_at(url).asend("work")
    await app_at(url + "&ssl_check_hostname=false").asend("work")


async def test_a_provider_is_asked_again_for_each_new_connection(guarded, app_at, assert_works, tmp_path):
    app = app_at(guarded.url)
    await assert_works(app)
    (tmp_path / "token").write_text("second")
    with guarded.client(password="first", protocol=2) as client:
        client.config_set("requirepass", "second")
        client.client_kill_filter(_type="normal")
    await asyncio.to_thread(app.send, "work")
    await app.asend("work")
    assert (await app.queue().acounts())["pending"] == 2


async def test_a_provider_that_fails_is_an_outage_and_a_wrong_token_a_refusal(guarded, app_at, tmp_path, monkeypatch):
    monkeypatch.setitem(RETRY_WINDOW, "", 0.05)
    app = app_at(guarded.url)
    for token, kind in ((b"\xff", BrokerUnavailable), (b"wrong", BrokerRefused)):
        (tmp_path / "token").write_bytes(token)
        for call in (app.asend("work"), asyncio.to_thread(app.send, "work")):
            with pytest.raises(BrokerUnavailable) as raised:
                await call
            assert raised.type is kind


def test_a_provider_serves_the_store_of_results_also_in_child_processes(guarded, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    with Process(sys.executable, "program.py", guarded.url, cwd=tmp_path) as program:
        assert program.wait(60) == 0, program.output
        assert "reached" in program.output
