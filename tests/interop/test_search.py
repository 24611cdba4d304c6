"""Searching jobs that Node added and ran, in a queue that bullwork has never used."""


async def test_nodes_jobs_are_found(node, app):
    done = await node.add({"value": {"order": 1041}})
    failed = await node.add({"failures": 9, "message": "card refused", "order": 1041})
    late = await node.add({"order": 1041}, delay=600_000, jobId="a/b é")
    await node.work()
    await node.until_state(done, "completed")
    await node.until_state(failed, "failed")
    assert [job.id for job in await app.afind_jobs(data={"order": 1041})] == [late, failed, done]
    assert [job.id for job in await app.afind_jobs(error="Error: Card refused")] == [failed]


async def test_the_plain_sets_of_old_bulls_are_paged(app, redis, base):
    ids = [str(number) for number in range(1, 30)]
    for id in ids:
        redis.hset(base + id, mapping={"data": "{}", "timestamp": 1})
    redis.sadd(base + "completed", *ids)
    pages = [await app.afind_jobs(queue="default", limit=10)]
    while pages[-1].cursor:
        pages.append(await app.afind_jobs(queue="default", limit=10, cursor=pages[-1].cursor))
    assert [len(page) for page in pages] == [10, 10, 9]
    assert sorted(job.id for page in pages for job in page) == sorted(ids)
