"""Schedules that any process saves, and what operators can do to both kinds."""

import asyncio
from collections import Counter

import pytest

from bullwork import (
    BrokerUnavailable,
    Failure,
    InvalidArguments,
    InvalidOption,
    JobFailed,
    JobNotFound,
    ScheduleNotFound,
    chord,
    current,
    group,
)
from bullwork.brokers.contracts import Write
from bullwork.schedule import firing, state
from bullwork.schedule.firing import Firing
from tests.schedules.fleet import START, in_memory
from tests.support.waiting import auntil


@pytest.fixture
def web(fleet):
    """A process that has the task, and fires nothing."""
    return fleet.worker()


async def save(web, name="tidy", version=1, **options):
    await web.app.asave_schedule(name, web.tidy.s(version), **{"every": 10, **options})


async def test_racing_workers_fire_each_tick_of_many_schedules_once(fleet, web, monkeypatch):
    monkeypatch.setattr(firing, "_SCHEDULES_AT_ONCE", 4)
    for number in range(10):
        await save(web, f"s{number}", number)
    # One of them has never heard of the task.
    workers = [fleet.worker(), fleet.worker(), Firing(fleet.app, {})]
    await fleet.look([1, 9, *[10] * 4, 11, *[20] * 4], *workers)
    sent = Counter((each.options.headers["schedule"], each.data) for each in fleet.sent)
    assert sent == {(f"s{number}", b'{"version":%d}' % number): 2 for number in range(10)}
    assert fleet.fired == [10] * 10 + [20] * 10
    for number in range(10):
        assert await fleet.app.adelete_schedule(f"s{number}")
    assert await fleet.app.backend.ledger.items(state.SAVED) == {}


@pytest.mark.parametrize("setup", ["sqlite", "redis", "postgres", "rabbitmq"], indirect=True)
@pytest.mark.parametrize("stored", [False, True], ids=["before", "after"])
async def test_a_tick_whose_worker_dies_around_the_enqueue_runs_once(fleet, web, stored):
    await save(web)
    broker, enqueue = fleet.app.backend.broker, fleet.app.backend.broker.enqueue

    async def fatal(messages):
        if stored:
            await enqueue(messages)
        raise BrokerUnavailable("gone")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(BrokerUnavailable):
        patch.setattr(broker, "enqueue", fatal)
        await fleet.look(10, fleet.worker())
    await fleet.look([11, 14, 15], fleet.worker())
    await web.app.worker(burst=True).run()
    assert (await web.app.queue().acounts())["success"] == 1
    assert (await web.app.aschedule_info("tidy")).last_state == "success"


@in_memory
async def test_saving_again_replaces_it_and_loses_no_tick(fleet, web):
    worker = fleet.worker()
    await save(web)
    await fleet.look([1, 10], worker)
    fleet.now = 20.5
    await save(web, version=2)
    await fleet.look(21, worker)
    await save(web, version=3, every=7)
    await fleet.look(range(22, 40), worker)
    assert await web.app.adelete_schedule(" tidy ") and not await web.app.adelete_schedule("tidy")
    await fleet.look(range(40, 60), worker)
    sevens = [at for at in range(22, 40) if (START + at) % 7 == 0]
    assert fleet.fired == [10, 20, *sevens]
    assert [each.data[-2:-1] for each in fleet.sent] == [b"1", b"2", *[b"3"] * len(sevens)]


@in_memory
@pytest.mark.parametrize(
    ("missed", "back", "caught_up"),
    [("once", 700, [600]), ("all", 700, [300, 600]), ("skip", 700, []), ("skip", 630, [600])],
)
async def test_ticks_that_came_with_no_worker_running(fleet, web, missed, back, caught_up):
    await save(web, every=300, missed=missed)
    await fleet.look([back, 900], fleet.worker())
    assert fleet.fired == [*caught_up, 900]


@in_memory
@pytest.mark.parametrize(("missed", "expected"), [("once", [10, 40]), ("all", [10, 20])])
async def test_runs_need_not_overlap(fleet, web, missed, expected):
    await save(web, overlap=False, missed=missed)
    await fleet.look([1, 10, 20, 30], worker := fleet.worker())
    await web.app.worker(burst=True).run()
    await fleet.look([35, 40], worker)
    assert fleet.fired == expected


@in_memory
@pytest.mark.parametrize("is_saved", [True, False], ids=["saved", "declared"])
async def test_a_process_without_the_code_pauses_runs_and_resumes(fleet, web, is_saved):
    operator, options = fleet.app, {"every": 10, "missed": "all"}
    worker = fleet.worker() if is_saved else fleet.worker(**options)
    if is_saved:
        await save(web, **options)
    await fleet.look([1, 10], worker)
    await operator.apause_schedule("tidy")
    if is_saved:
        await save(web, version=2, **options)
    else:
        worker = fleet.worker(2, **options)
    await fleet.look(range(15, 36, 5), worker)
    job = await operator.arun_schedule("tidy")
    info = await operator.aschedule_info("tidy")
    assert (info.saved, info.paused, info.next_run) == (is_saved, True, None)
    assert (info.last_id, info.last_state, (await job.ainfo()).data) == (job.id, "pending", {"version": 2})
    await operator.aresume_schedule("tidy")
    await fleet.look([36, 40], worker)
    assert fleet.fired == [10, 35, 40]
    for call in (operator.apause_schedule, operator.aresume_schedule, operator.arun_schedule, operator.aschedule_info):
        with pytest.raises(ScheduleNotFound, match="no schedule 'tidi'"):
            await call("tidi")


@in_memory
async def test_a_declared_schedule_can_be_paused_and_run_before_any_worker_has_seen_it(fleet):
    worker = fleet.worker(every=10)
    await worker.app.apause_schedule("tidy")
    await worker.app.arun_schedule("tidy")
    await fleet.look([1, 10, 20], worker)
    assert fleet.fired == [1]


@in_memory
async def test_a_declared_schedule_hides_a_saved_one_of_its_name(fleet, web, caplog):
    await save(web, version=1)
    declaring, other = fleet.worker(2, every=10), fleet.worker()
    await fleet.look(1, declaring)
    await fleet.look([5, 10, 15, 20], declaring, other)
    assert "'tidy' is both declared and saved" in caplog.text
    assert [each.saved for each in await web.app.aschedules()] == [False]
    with pytest.raises(InvalidOption, match="declared in code"):
        await save(web)
    await fleet.look([30, 40], other)
    assert list(zip(fleet.fired, [each.data[-2:-1] for each in fleet.sent], strict=True)) == [
        (10, b"2"), (20, b"2"), (40, b"1"),
    ]  # fmt: skip
    assert await web.app.adelete_schedule("tidy")
    with pytest.raises(InvalidOption, match="Pause it"):
        await declaring.app.adelete_schedule("tidy")


@in_memory
async def test_runs_follow_a_deploy_and_show_where_it_breaks_them(fleet, web, make_app):
    await save(web)
    app = make_app("memory://")
    app.backend = fleet.app.backend

    @app.task(name="clean", aliases=["tidy"], queue="moved")
    async def clean(version: list[int]) -> None: ...

    await fleet.look([1, 10], Firing(app, {}))
    assert (fleet.sent[0].task, fleet.sent[0].queue) == ("clean", "moved")
    await app.worker(queues=["moved"], burst=True).run()
    info = await web.app.aschedule_info("tidy")
    assert (info.last_state, info.queue) == ("failure", "moved") and "version" in info.last_error.message

    @app.task(name="clean", aliases=["tidy"], queue="moved")
    async def clean(version: int, edition: int = 2) -> None: ...  # noqa: F811

    await app.areplay_dead_letters()
    await app.worker(queues=["moved"], burst=True).run()
    info = await web.app.aschedule_info("tidy")
    assert (info.last_state, info.last_error) == ("success", None)


@in_memory
async def test_runs_have_their_keys_even_if_a_worker_cannot_work_them_out(fleet, web):
    @web.app.task(name="sync", order_key="account")
    async def sync(account: str) -> None: ...

    await web.app.asave_schedule("job", sync.s("acme"), every=10)
    await web.app.asave_schedule("flow", group(sync.s("acme")), every=10)
    changed = fleet.worker()

    @changed.app.task(name="sync", order_key="number")
    async def sync_by_number(number: int) -> None: ...

    for at, worker in ((10, web), (20, Firing(fleet.app, {})), (30, changed)):
        await fleet.look(at, worker)
    assert [each.options.order_key for each in fleet.sent] == ["acme"] * 6


@in_memory
async def test_a_schedule_that_cannot_be_read_holds_up_no_other(fleet, web, caplog):
    ledger = fleet.app.backend.ledger
    for name in ("damaged", "foreign", "sound"):
        await save(web, name, every=None, cron="*/10 * * * * *")
    [foreign] = await ledger.get(state.SAVED, "n:foreign")
    await ledger.write([Write(state.SAVED, {"n:damaged": b"\xff", "n:foreign": foreign.replace(b"UTC", b"Mars/Gale")})])
    errors = []
    await fleet.look([1, 10, 10, 10, 20], Firing(fleet.app, {}, on_error=errors.append))
    assert fleet.fired == [10, 20]
    assert "'damaged' could not be read" in caplog.text and errors[0].__notes__ == ["In schedule 'foreign'."]
    await save(web, "damaged")
    assert [each.name for each in await web.app.aschedules()] == ["damaged", "foreign", "sound"]


@pytest.mark.parametrize("setup", ["sqlite", "redis", "postgres"], indirect=True)
async def test_schedules_of_both_kinds_are_paged_by_name(fleet, web):
    await fleet.look(1, fleet.worker(every=10))
    names = ["Zed", "acme", "acme:1", "acme:2", "acme:é", "tidy", "zoo"]
    for name in set(names) - {"tidy"}:
        await save(web, name)

    async def pages(limit, prefix=""):
        found = [await fleet.app.aschedules(prefix=prefix, limit=limit)]
        while found[-1].cursor is not None:
            found.append(await fleet.app.aschedules(prefix=prefix, limit=limit, cursor=found[-1].cursor))
        return [[each.name for each in page] for page in found]

    assert await pages(None) == [names]
    assert await pages(3) == [names[:3], names[3:6], names[6:]]
    assert await pages(1, "acme:") == [["acme:1"], ["acme:2"], ["acme:é"]]
    assert await pages(5, "u") == [[]]


@in_memory
async def test_an_idle_worker_reads_and_writes_no_more_for_many_schedules(fleet, web, monkeypatch):
    ledger, traffic = fleet.app.backend.ledger, []

    def noting(method):
        async def noted(*args):
            traffic.append((method.__name__, len(repr(args)), len(repr(answer := await method(*args)))))
            return answer

        return noted

    async def idle_traffic(count, start):
        worker = fleet.worker()
        for number in range(count):
            worker.app.schedule(f"d{number}", worker.tidy.s(1), cron="@monthly")
            await save(web, f"s{number}", every=None, cron="@monthly")
        await fleet.look([start, start + 2], worker)
        traffic.clear()
        await fleet.look(range(start + 3, start + 30), worker)
        await ledger.drop(state.DECLARERS)
        return traffic.copy()

    for name in ("read", "write", "scan"):
        monkeypatch.setattr(ledger, name, noting(getattr(ledger, name)))
    assert await idle_traffic(2, 100) == await idle_traffic(200, 200)


@in_memory
def test_what_cannot_be_saved_is_refused(web):
    @web.app.task
    def echo(text: str) -> None: ...

    with pytest.raises(InvalidOption, match=r"Schedule 'a': .*Did you mean 'cron'"):
        web.app.save_schedule("a", echo.s(""), crom="@daily")
    with pytest.raises(InvalidArguments, match="limit for a saved one"):
        web.app.save_schedule("a", echo.s("x" * 70_000), every=5)
    assert web.app.schedules() == []


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "cluster", "rabbitmq"], indirect=True)
async def test_running_workers_follow_and_an_ending_outlives_its_job(make_app, setup, start_worker):
    app, operator = make_app(**setup), make_app(**setup)

    @app.task
    async def invert(number: float) -> float:
        return 1 / number

    @app.task
    async def total(numbers: list[float]) -> float:
        return sum(numbers)

    async def info_with(name, **wanted):
        async def matching():
            info = await operator.aschedule_info(name)
            return all(getattr(info, field) == value for field, value in wanted.items()) and info

        return await auntil(matching, 60)

    await start_worker(app)
    await app.asave_schedule("often", invert.s(2), every=0.2)
    await auntil(lambda: operator.schedule_info("often").last_id, 60)
    await operator.adelete_schedule("often")

    await app.asave_schedule("flow", chord(group(invert.s(2), invert.s(4)), total.s()), cron="0 0 29 2 *")
    await app.asave_schedule("job", invert.s(0), cron="0 0 29 2 *")
    flow, job = await asyncio.gather(operator.arun_schedule("flow"), operator.arun_schedule("job"))
    assert await flow.aget(60) == 0.75
    with pytest.raises(JobFailed):
        await job.aget(60)

    async def are_recorded():
        slots, _ = await state.load(app.backend.ledger, [state.Row("flow", True), state.Row("job", True)])
        return all(slot.entry.last_ending() for slot in slots)

    await auntil(are_recorded, 60)
    await operator.adelete_dead_letters()
    with pytest.raises(JobNotFound):
        await job.ainfo()
    assert (await info_with("job", last_state="failure")).last_error.type == "ZeroDivisionError"
    await info_with("flow", last_state="success", last_id=flow.id)


@pytest.mark.parametrize("is_workflow", [False, True])
async def test_a_run_can_be_durable_and_have_keys_children_and_a_handler(make_app, start_worker, is_workflow):
    app, failures = make_app("memory://"), []

    @app.task
    async def note(failure: Failure) -> None:
        failures.append(failure.error.message)

    @app.task(order_key="account")
    async def post(account: str) -> str:
        return account

    @app.task(durable=True, fair_key="account", on_error=note)
    async def close_books(account: str) -> None:
        raise ValueError(await current().acall(post.si(account)))

    async def is_reported():
        return failures and (await app.aschedule_info("books")).last_state == "failure"

    call = close_books.si("acme")
    await app.asave_schedule("books", call | post.si("") if is_workflow else call, cron="@yearly")
    await start_worker(app)
    await app.arun_schedule("books")
    await auntil(is_reported)
    assert failures == ["acme"]
