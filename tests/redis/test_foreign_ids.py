"""Ids that only another client could have written."""


async def test_an_id_that_is_not_utf8_is_dead_lettered_and_holds_up_no_limit(
    make_app, redis_server, namespace, start_worker, caplog
):
    app = make_app(url=redis_server.url)
    task = app.task(name="t", max_concurrency=1)(lambda: 1)
    first, base = await task.adelay(), f"{namespace}:default:".encode()
    with redis_server.client() as client:
        client.hset(base + b"\xff", mapping={"name": "t", "data": "{}", "opts": "{}", "timestamp": 1})
        client.lpush(base + b"wait", b"\xff")
    last = await task.adelay()
    await start_worker(app, concurrency=3)
    assert [await first.aget(30), await last.aget(30)] == [1, 1]
    [dead] = await app.adead_letters()
    assert dead.error.message == "The job cannot be run: its id is not UTF-8."
    assert b"\\udcff failed" in caplog.text.encode()
