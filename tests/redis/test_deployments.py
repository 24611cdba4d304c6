"""One Redis server, as people set it up and as they get it wrong."""

import logging
import time
import traceback
from urllib.parse import quote

import pytest

from bullwork import BrokerUnavailable, BullworkError, InvalidOption
from bullwork.brokers.redis.client.client import RETRY_WINDOW
from bullwork.errors import BrokerRefused
from tests.support.servers import RedisServer, free_port

PASSWORD = "s3cret/@:#?%é"
ESCAPED = quote(PASSWORD, safe="")
#: As in docs/redis.md.
LEAST_RIGHTS = (
    "+@read +@write +@scripting +@pubsub +@connection -@dangerous +info +time "
    "+client|setname +client|id +client|tracking"
)


@pytest.fixture(scope="module")
def guarded():
    with RedisServer("--requirepass", PASSWORD) as server:
        yield server


def add_user(server, name, rights):
    with server.client(password=PASSWORD, protocol=2) as client:
        client.execute_command("ACL", "SETUSER", name, "on", ">s3cret", "resetchannels", *rights.split())
    return f"redis://{name}:s3cret@127.0.0.1:{server.port}"


def error_of(make_app, url, kind):
    with pytest.raises(kind) as raised:
        make_app(url).send("work")
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


@pytest.mark.parametrize("form", ["redis://:{password}@{host}", " REDIS://{host}/?password={password}\n"])
async def test_password(guarded, app_at, assert_works, caplog, form):
    caplog.set_level(logging.DEBUG)
    app = app_at(form.format(password=ESCAPED, host=f"127.0.0.1:{guarded.port}"))
    await assert_works(app)
    assert "s3cret" not in repr(app) + app.backend.label + caplog.text


async def test_an_acl_user_confined_to_the_namespace(guarded, app_at, assert_works, namespace):
    app = app_at(add_user(guarded, namespace, f"~{namespace}:* &{namespace}:* {LEAST_RIGHTS}"))
    await assert_works(app)
    assert [queue.name for queue in await app.aqueues()] == ["default"]
    with guarded.client(password=PASSWORD, protocol=2) as client:
        assert [entry for entry in client.acl_log() if entry["username"] == namespace] == []


@pytest.mark.parametrize("rights", ["~other:* &* +@all", "~* &* +@all -@scripting", "~* &* +@all -hset"])
def test_an_acl_that_forbids_too_much(guarded, make_app, namespace, rights):
    assert "ACL" in error_of(make_app, add_user(guarded, namespace, rights), BrokerRefused)


async def test_a_worker_without_the_right_to_channels_says_so(guarded, app_at, namespace):
    with pytest.raises(BrokerRefused, match="ACL"):
        await app_at(add_user(guarded, namespace, "~* +@all")).worker().run()


@pytest.mark.parametrize("credentials", ["", ":s3cret-wrong@", "nobody:s3cret@", "s3cret@"])
async def test_wrong_credentials_are_refused_at_once(guarded, make_app, credentials):
    url, began = f"redis://{credentials}127.0.0.1:{guarded.port}", time.monotonic()
    assert "password" in error_of(make_app, url, BrokerRefused)
    with pytest.raises(BrokerRefused):
        await make_app(url).worker().run()
    assert time.monotonic() - began < 2.9, "it waited out the window for retries"


def test_a_password_that_the_server_does_not_want_or_echoes(redis_server, make_app):
    error_of(make_app, f"redis://:s3cret@127.0.0.1:{redis_server.port}", BrokerRefused)
    with RedisServer("--rename-command", "AUTH", "hidden") as server:
        error_of(make_app, f"redis://:s3cret@127.0.0.1:{server.port}", BrokerRefused)


async def test_databases_are_separate(redis_server, app_at, assert_works, namespace):
    await assert_works(app_at(f"{redis_server.url}/3"))
    with redis_server.client(db=3) as third, redis_server.client() as first:
        assert third.exists(f"{namespace}:default:completed")
        assert first.keys(f"{namespace}:*") == []
    assert (await app_at(f"{redis_server.url}?db=3").queue().acounts())["success"] == 2


async def test_tls_with_a_client_certificate(tls, app_at, assert_works):
    cert, key, ca = tls.certificate
    await assert_works(
        app_at(f"rediss://localhost:{tls.tls_port}?ssl_ca_certs={ca}&ssl_certfile={cert}&ssl_keyfile={key}")
    )


async def test_tls_checks_the_servers_certificate_unless_told_not_to(tls, app_at, assert_works):
    cert, key, _ = tls.certificate
    url = f"rediss://localhost:{tls.tls_port}?ssl_certfile={cert}&ssl_keyfile={key}"
    assert "certificate" in error_of(app_at, url, BrokerRefused)
    await assert_works(app_at(url + "&ssl_cert_reqs=none"))


async def test_unix_socket(app_at, assert_works):
    with RedisServer("--unixsocket", "redis.sock", "--port", 0, "--requirepass", "s3cret") as server:
        await assert_works(app_at(f"unix://:s3cret@{server.folder}/redis.sock?db=2"))


@pytest.mark.parametrize(
    ("policy", "warning"), [("noeviction", None), ("allkeys-lru", "drop jobs"), ("volatile-ttl", "drop the leases")]
)
async def test_a_worker_warns_of_eviction(app_at, start_worker, caplog, policy, warning):
    with RedisServer("--maxmemory-policy", policy) as server:
        app = app_at(server.url)
        worker = await start_worker(app)
        await (await app.asend("work")).aget(20)
        await worker.stop()
    warnings = [record.getMessage() for record in caplog.records if "maxmemory-policy" in record.getMessage()]
    assert [policy in text and warning in text for text in warnings] == ([True] if warning else [])


async def test_a_full_server_refuses_new_jobs_and_lets_workers_drain(app_at, start_worker):
    with RedisServer() as server:
        app = app_at(server.url)
        jobs = await app.asend_many("work", [{"value": 1}] * 50)
        jobs.append(await app.asend("work", {"value": 1}, countdown=0.05))
        server.command("CONFIG", "SET", "maxmemory", 1)
        with pytest.raises(BrokerUnavailable, match="maxmemory"):
            await app.asend("work")
        worker = await start_worker(app, concurrency=4)
        assert [await job.aget(20) for job in jobs] == [1] * 51
        await worker.stop()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:s3cret@127.0.0.1:port", "host, port or database"),
        ("redis://:s3cret@127.0.0.1:{port}/one", "host, port or database"),
        ("redis://:s3cret?x@127.0.0.1:{port}", "%-escaped"),
        ("redis://127.0.0.1:{port}/99", "DB index"),
        ("redis://127.0.0.1:{port}?pasword=s3cret", "Did you mean 'password'"),
        ("redis://:s3cret@127.0.0.1:{port},127.0.0.1:{port}", "several hosts"),
        ("redis://:s3cret@127.0.0.1:{port}?ssl_cert_reqs=none", "rediss"),
        ("rediss://:s3cret@127.0.0.1:{port}?ssl_ca_certs=missing.pem", "ssl_ca_certs names no file"),
        ("rediss://:s3cret@127.0.0.1:{port}?ssl_cert_reqs=maybe", "required, optional or none"),
        ("redis://127.0.0.1:{port}?socket_timout=1", "Did you mean 'socket_timeout'"),
        ("redis://127.0.0.1:{port}?socket_timeout=s3cret", "socket_timeout has an invalid value"),
        ("redis://127.0.0.1:{port}?socket_timeout=0", "socket_timeout has an invalid value"),
        ("redis://127.0.0.1:{port}?password=x&s3cret=y", "unknown parameter"),
        ("rediss://127.0.0.1:{port}?ssl_min_version=5", "ssl_min_version has an invalid value"),
        ("redis://127.0.0.1:{port}?ssl=true", "rediss"),
        ("redis+cluster://127.0.0.1:{port},password=s3cret", "host, port or database"),
        ("redis://127.0.0.1:{port}?credential_provider=nowhere:provider", "cannot be imported"),
        ("redis://127.0.0.1:{port}?credential_provider=s3cret", "cannot be imported"),
        ("redis://127.0.0.1:{port}?credential_provider=s3cret!", "cannot be imported"),
        ("unix://missing/r.sock&password=s3cret", "path is unclear"),
        ("unix://:s3cret/missing/r.sock", "path is unclear"),
        ("redis://127.0.0.1:{port}?credential_provider=os:name", "instance of redis.CredentialProvider"),
        ("redis://:s3cret@127.0.0.1:{port}?credential_provider=os:name", "Keep one"),
        ("redis+sentinel://:s3cret@127.0.0.1:{port}", "names no service"),
        ("redis+sentinel://127.0.0.1:{port}/main", "not a sentinel"),
        ("redis+cluster://:s3cret@127.0.0.1:{port}/1", "only database 0"),
        ("redis+cluster://127.0.0.1:{port}", "cluster support"),
    ],
)
def test_a_wrong_url_names_its_cause(redis_server, make_app, url, cause):
    url = url.format(port=redis_server.port)
    assert cause in error_of(make_app, url, (InvalidOption, BrokerRefused))


def test_a_path_that_is_masked_is_not_quoted_in_an_error(make_app, monkeypatch, tmp_path):
    monkeypatch.setitem(RETRY_WINDOW, "", 0)
    assert "running and reachable" in error_of(make_app, f"unix://{tmp_path}/r.sock,pw=s3cret", BrokerUnavailable)


def test_a_server_that_is_not_there_or_speaks_tls(tls, make_app, monkeypatch):
    monkeypatch.setitem(RETRY_WINDOW, "", 0.05)
    assert "running and reachable" in error_of(make_app, f"redis://:s3cret@127.0.0.1:{free_port()}", BullworkError)
    assert "rediss://" in error_of(make_app, f"redis://:s3cret@127.0.0.1:{tls.tls_port}", BrokerUnavailable)
