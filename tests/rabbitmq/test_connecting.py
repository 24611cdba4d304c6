"""URLs, virtual hosts, TLS and logins."""

import logging
import traceback

import pytest

from bullwork import Backoff, BrokerUnavailable, InvalidOption, current
from bullwork.brokers.rabbitmq.address import Address
from bullwork.errors import BrokerRefused
from tests.support.ports import free_port
from tests.support.servers import RabbitServer
from tests.support.tls import make_certificate
from tests.support.waiting import auntil

PASSWORD = "p@ss/w#rd:?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    certificate, port = make_certificate(tmp_path_factory.mktemp("tls")), free_port()
    config = {
        "listeners.ssl.default": f"127.0.0.1:{port}",
        "ssl_options.cacertfile": certificate.ca,
        "ssl_options.certfile": certificate.cert,
        "ssl_options.keyfile": certificate.key,
        "ssl_options.verify": "verify_peer",
        "ssl_options.fail_if_no_peer_cert": "true",
        "default_user": "app",
        "default_pass": "s3cret@/x",
        "default_vhost": "a/b c",
        "max_message_size": 100_000,
    }
    with RabbitServer(config) as server:
        server.certificate, server.tls_port = certificate, port
        server.url = f"amqp://app:s3cret@/x@127.0.0.1:{server.port}/a%2Fb%20c"
        yield server


async def round_trip(app, start_worker):
    @app.task
    async def double(n: int) -> int:
        return 2 * n

    await start_worker(app)
    return await (await double.adelay(21)).aget(30)


async def test_a_virtual_host_and_a_password_with_odd_characters(make_app, start_worker, server):
    assert await round_trip(make_app(server.url, results="memory://"), start_worker) == 42


async def test_tls_with_a_client_certificate(make_app, start_worker, server):
    url = server.url.replace("amqp:", "AMQPS:").replace(str(server.port), str(server.tls_port))
    cert, key, ca = server.certificate
    app = make_app(f"{url}?cafile={ca}&certfile={cert}&keyfile={key}", results="memory://")
    assert await round_trip(app, start_worker) == 42
    with pytest.raises(BrokerRefused, match="cafile"):
        await make_app(url).asend("t")


@pytest.mark.parametrize(
    ("old", "new", "says"), [("app:", "nobody:", "refused the login"), ("a%2Fb", "x", "virtual host")]
)
async def test_a_refusal_names_its_cause_and_no_password(make_app, server, caplog, old, new, says):
    caplog.set_level(logging.DEBUG)
    app = make_app(server.url.replace(old, new))
    for attempt in (app.asend("t"), app.worker().run()):
        with pytest.raises(BrokerRefused, match=says) as caught:
            await attempt
        assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + caplog.text + repr(app.backend)


def test_a_message_over_the_servers_limit_is_refused_and_the_next_is_not(make_app, server):
    app = make_app(server.url)
    with pytest.raises(BrokerRefused, match="max_message_size"):
        app.send("t", "x" * 200_000)
    app.send("t", "x")
    assert app.queue().counts()["pending"] == 1


def test_a_job_that_the_server_refuses_is_not_left_in_the_store(make_app, server):
    app = make_app(server.url, results="memory://")
    with pytest.raises(BrokerRefused, match="max_message_size"):
        app.send("t", "x" * 200_000, id="big")
    assert not any(app.queue().counts().values())


def test_a_job_that_would_be_blocked_is_refused_at_once_if_it_is_too_large(make_app, server, tmp_path):
    app = make_app(server.url, results=f"sqlite:///{tmp_path}/store.db")
    app.send_many("t", ["first", "x" * 99_000], order_key="k")
    with pytest.raises(BrokerRefused, match="max_message_size"):
        app.send_many("t", ["small", "x" * 100_000], order_key="k")
    app.send("t", "x" * 99_100, order_key="k")
    assert {state: count for state, count in app.queue().counts().items() if count} == {"pending": 1, "scheduled": 2}
    assert make_app(server.url).queue().counts()["pending"] == 1


async def test_with_a_store_a_job_that_outgrows_the_servers_limit_has_all_its_retries(make_app, start_worker, server):
    app = make_app(server.url, results="memory://")

    @app.task(retries=3, backoff=Backoff.none())
    async def fails(text: str):
        raise ValueError("e" * 4000)

    await fails.adelay("x" * 97_000)
    await start_worker(app)
    [letter] = await auntil(app.adead_letters)
    [record] = await app.backend.jobs.get("default", [letter.id])
    assert (letter.reason, len(record.message.history), len(letter.data["text"])) == ("retries_exhausted", 4, 97_000)


async def test_a_job_that_outgrows_the_servers_limit_is_a_dead_letter(make_app, start_worker, server):
    app = make_app(server.url)

    @app.task(retries=5)
    async def fails(text: str):
        raise ValueError("e" * 4000)

    job = await fails.adelay("x" * 97_000)
    await start_worker(app, visibility_timeout=1)
    [letter] = await auntil(app.adead_letters)
    assert (letter.id, len(letter.data["text"])) == (job.id, 97_000)
    assert "max_message_size" in letter.error.message


@pytest.mark.parametrize("retries", [0, 5])
@pytest.mark.parametrize("room", [0, 3000])
async def test_the_worker_decides_where_a_job_that_outgrows_the_limit_goes(
    make_app, start_worker, server, retries, room
):
    app, ran = make_app(server.url), []

    @app.task(name="fails", retries=retries)
    async def fails(text: str):
        ran.append(current().retries)
        raise ValueError("e" * 4000)

    # With no room, not even the error that the worker gives for the fault fits into the body.
    text = "x" * (99_780 - room)
    job = await fails.adelay(text)
    await start_worker(app, dead_letter_queue="morgue")
    for runs in (1, 2):
        await auntil(lambda runs=runs: len(ran) == runs)
        [record] = await auntil(lambda: dead_records(app))
        assert (record.message.id, record.dead_letter, ran) == (job.id, "morgue", [0] * runs)
        assert text.encode() in record.message.data and "max_message_size" in record.error.message
        assert record.reason == ("invalid_data" if retries else "error")
        if runs == 1:
            assert await app.backend.broker.replay("default", [job.id]) == 1


async def test_a_worker_that_keeps_no_dead_letters_gets_none_for_an_outgrown_job(make_app, start_worker, server):
    app = make_app(server.url)

    @app.task(retries=5)
    async def fails(text: str):
        raise ValueError("e" * 4000)

    await fails.adelay("x" * 97_000)
    worker = await start_worker(app, dead_letter_queue=None)
    await auntil(lambda: worker.counters.get("failure"))
    await worker.stop()
    assert await dead_records(app) == [] and not any((await app.queue().acounts()).values())


async def dead_records(app):
    return (await app.backend.broker.dead_letters("default", None, 10)).items


def test_an_enqueue_with_no_server_raises_and_leaves_no_job(make_app):
    app = make_app(f"amqp://127.0.0.1:{free_port()}", results="memory://")
    with pytest.raises(BrokerUnavailable, match="Cannot reach RabbitMQ"):
        app.send("t")
    assert not any(app.queue().counts().values())


@pytest.mark.parametrize(
    ("url", "label", "password"),
    [
        ("amqp://", "RabbitMQ localhost:5672", "guest"),
        ("amqp://h/team#1", "RabbitMQ h:5672/team#1", "guest"),
        ("amqps://h//", "RabbitMQ h:5671", "guest"),
        ("amqp://u:a%40b@h/%2f", "RabbitMQ h:5672", "a@b"),
        (f"amqp://u:{PASSWORD}@h:1/v", "RabbitMQ h:1/v", PASSWORD),
        ("amqp://u:p@rabbit/v?name=worker@box1", "RabbitMQ rabbit:5672/v", "p"),
        ("amqp://rabbit?auth=plain&name=a:b@box1:1/x", "RabbitMQ rabbit:5672", "guest"),
        ("amqp://u:a?b=c@[::1]:2/v?NAME=w@box1", "RabbitMQ ::1:2/v", "a?b=c"),
        ("amqp://me@corp:p@rabbit?name=w@box1", "RabbitMQ rabbit:5672", "p"),
    ],
)
def test_urls_as_people_write_them(url, label, password):
    address = Address.parse(url)
    assert (address.label, address.credentials.password) == (label, password)


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("amqp://u:secret@h:port", "valid host and port"),
        ("amqp://u:secret@rabbit..internal", "valid host and port"),
        ("amqp://u:secret", "valid host and port"),
        ("amqp://h:5672,password=secret", "valid host and port"),
        ("amqp://h;password=secret", "valid host and port"),
        ("amqp://u:secret@rabbit/v?nmae=worker@box1", "Did you mean 'name'"),
        ("amqp://u:12?secret=x@h", "%3F"),
        ("amqp://rabbit/secret@box1", "%40"),
        ("amqps://h?ca_file=x", "Did you mean 'cafile'"),
        ("amqp://h?auth=secret", "'plain' for a password"),
        ("amqp://h?cafile=x", "amqps://"),
        ("amqps://h?cafile=missing.pem", "missing.pem"),
    ],
)
def test_a_bad_url_names_its_fault(url, says):
    with pytest.raises(InvalidOption, match=says) as caught:
        Address.parse(url)
    assert "secret" not in str(caught.value)


def test_a_connections_name_may_hold_an_at_sign():
    assert Address.parse("amqp://u:p@rabbit/v?name=worker@box1").name == "worker@box1"
