import asyncio

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import bullwork
from bullwork import Backoff, BrokerUnavailable, Retry, Signal, current
from bullwork.integrations import otel
from bullwork.stats.store import read_totals


class Traced:
    def __init__(self, app):
        self._exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.app, self.span = app, self.provider.get_tracer("test").start_as_current_span
        otel.instrument(app, tracer_provider=self.provider)

    def named(self, name):
        return [span for span in self._exporter.get_finished_spans() if span.name == name]

    async def work(self):
        await self.app.worker(burst=True).run()


@pytest.fixture
def traced(make_app):
    return Traced(make_app("memory://"))


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_the_trace_crosses_from_enqueue_to_handler(app, kind):
    traced = Traced(app)

    def handler() -> list[str]:
        with traced.span("query"):
            return [baggage.get_baggage("tenant"), current().headers["own"]]

    async def ahandler() -> list[str]:
        return handler()

    task = app.task(name="t")(handler if kind == "def" else ahandler).using(headers={"own": "kept"})
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with traced.span("request"):
        job = task.delay() if kind == "def" else await task.adelay()
    context.detach(token)
    await traced.work()

    assert job.get(0) == ["acme", "kept"]
    [request], [send], [process], [query] = map(traced.named, ("request", "send default", "process default", "query"))
    for parent, child in ((request, send), (send, process), (process, query)):
        assert (child.context.trace_id, child.parent.span_id) == (request.context.trace_id, parent.context.span_id)
    assert (send.kind, process.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert [link.context.span_id for link in process.links] == [send.context.span_id]
    for span, operation in ((send, "send"), (process, "process")):
        assert {
            "messaging.system": "bullwork",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": "default",
            "messaging.message.id": job.id,
            "bullwork.task.name": "t",
        }.items() <= dict(span.attributes).items()


async def test_each_retry_is_a_span_of_the_same_trace(app):
    traced = Traced(app)

    @app.task(retries=2, backoff=Backoff.none())
    def flaky() -> None:
        if current().retries < 2:
            raise Retry() if current().retries else KeyError("gone")

    flaky.delay()
    await traced.work()
    [send], attempts = traced.named("send default"), traced.named("process default")
    assert [span.parent.span_id for span in attempts] == [send.context.span_id] * 3
    assert [span.attributes["bullwork.job.retries"] for span in attempts] == [0, 1, 2]
    assert [span.attributes.get("error.type") for span in attempts] == ["KeyError", None, None]
    assert [span.status.status_code for span in attempts] == [StatusCode.ERROR, StatusCode.UNSET, StatusCode.UNSET]
    assert [[event.name for event in span.events] for span in attempts] == [["exception"], ["retry"], []]


async def test_a_time_limit_is_an_error(traced):
    @traced.app.task(time_limit=0.02)
    async def slow() -> None:
        await asyncio.sleep(60)

    slow.delay()
    await traced.work()
    assert traced.named("process default")[0].status.status_code is StatusCode.ERROR


async def test_workflow_steps_stay_in_their_own_traces(app):
    traced = Traced(app)

    @app.task
    def double(x: int) -> int:
        return 2 * x

    @app.task
    def total(values: list[int]) -> int:
        return sum(values)

    for _ in range(2):
        with traced.span("request"):
            parts = [bullwork.chain(double.s(1), double.s()), double.s(3)]
            bullwork.chain(bullwork.chord(parts, total.s()), double.s()).delay()
    await app.worker(burst=True, concurrency=8).run()
    traces = [span.context.trace_id for span in traced.named("process default")]
    assert [traces.count(request.context.trace_id) for request in traced.named("request")] == [5, 5]


async def test_a_batch_is_one_span_and_a_handlers_enqueue_is_its_child(traced):
    leaf = traced.app.task(name="leaf")(lambda: None)

    @traced.app.task
    def fan_out() -> None:
        leaf.delay_many([()] * 3)

    fan_out.delay()
    await traced.work()
    (_, batch), (first, *leaves) = traced.named("send default"), traced.named("process default")
    assert batch.attributes["messaging.batch.message_count"] == 3
    assert batch.parent.span_id == first.context.span_id
    assert [span.parent.span_id for span in leaves] == [batch.context.span_id] * 3


async def test_a_job_without_a_valid_trace_starts_its_own(traced):
    task = traced.app.task(name="t")(lambda: None)
    otel.uninstrument(traced.app)
    jobs = [task.delay(), task.using(headers={"traceparent": "nonsense"}).delay()]
    for _ in range(2):
        otel.instrument(traced.app, tracer_provider=traced.provider)
    with traced.span("the worker's whole life"):
        await traced.work()
    assert [job.info().state for job in jobs] == ["success"] * 2
    assert [span.parent for span in traced.named("process default")] == [None, None]
    assert not traced.named("send default")


def test_a_failed_enqueue_is_recorded_and_raised(make_app, tmp_path):
    (tmp_path / "junk.db").write_text("not a database " * 100)
    traced = Traced(make_app(f"sqlite:///{tmp_path / 'junk.db'}"))
    with pytest.raises(BrokerUnavailable):
        traced.app.send("t")
    assert traced.named("send default")[0].attributes["error.type"].startswith("bullwork.errors.Broker")


async def test_without_an_sdk_jobs_carry_nothing(make_app):
    app = make_app("memory://")
    otel.instrument(app, tracer_provider=trace.NoOpTracerProvider())
    job = app.task(name="t")(lambda: dict(current().headers)).delay()
    await app.worker(burst=True).run()
    assert job.get(0) == {}


async def test_each_attempt_of_a_step_has_a_span_and_a_suspension_is_no_failure(traced):
    app, outages, go = traced.app, [ConnectionError("down")], Signal("go")

    @app.step(name="charge", retries=1, backoff=Backoff.none())
    def charge() -> str:
        with traced.span("query"):
            if outages:
                raise outages.pop()
            return current().step_id

    @app.task(durable=True)
    def order() -> str:
        step_id = charge()
        current().receive(go)
        return step_id

    job = order.delay()
    await traced.work()
    job.signal(go)
    await traced.work()

    (first, resumed), steps = traced.named("process default"), traced.named("step charge")
    assert [span.status.status_code for span in steps] == [StatusCode.ERROR, StatusCode.UNSET]
    assert {(span.parent.span_id, span.attributes["bullwork.step.id"]) for span in steps} == {
        (first.context.span_id, job.get(0))
    }
    assert [span.parent.span_id for span in traced.named("query")] == [span.context.span_id for span in steps]
    assert resumed.context.trace_id == first.context.trace_id
    assert all(span.status.status_code is StatusCode.UNSET and not span.events for span in (first, resumed))
    [tally] = (await read_totals(app.backend.ledger)).values()
    assert (tally.success, tally.failure, tally.retry, tally.revoked) == (1, 0, 0, 0)
