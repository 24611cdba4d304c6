"""A job makes the same call, with the same values, as calling the function does."""

import inspect

import pytest

from bullwork import chain, group
from tests.values.observing import observe
from tests.values.samples import MODELS, SAMPLES, SCALARS, STRUCTURES


def echo_of(app, annotation, returns=inspect.Signature.empty, **options):
    def echo(value):
        return value

    echo.__annotations__ = {"value": annotation} | ({} if returns is inspect.Signature.empty else {"return": returns})
    return app.task(**{"name": "echo", **options})(echo)


@pytest.fixture
def app(make_app):
    return make_app(url="memory://")


@pytest.mark.parametrize("executor", ["async", "thread", "process"])
async def test_generated_calls_are_the_same_as_direct_ones(start_worker, executor):
    from tests.values import generated

    expected = []
    for case in generated.CASES[executor]:
        # Each twice, since a call that is like an earlier one takes a shorter way.
        for args, kwargs in [case.call() for _ in range(3)] * 2:
            direct = case.function(*args, **kwargs)
            direct = await direct if inspect.isawaitable(direct) else direct
            expected.append((await case.task.adelay(*args, **kwargs), direct, case.source, args, kwargs))
    await start_worker(generated.app, concurrency=2)
    for job, direct, *what in expected:
        assert await job.aget(60) == direct, what


def test_every_sample_arrives_the_same(app):
    for annotation, values in SAMPLES:
        for raw in (False, True):
            app.tasks.clear()
            parameters = echo_of(app, annotation, raw=raw).parameters
            for value in values * 2:
                [arrived], _ = parameters.decode(parameters.encode((value,), {}))
                assert observe(arrived) == observe(value), annotation


def test_annotated_results_come_back_the_same(app):
    for annotation, values in (*SCALARS, *STRUCTURES, *MODELS):
        app.tasks.clear()
        parameters = echo_of(app, annotation, annotation).parameters
        for value in values:
            arrived = parameters.decode_result(parameters.encode_result(value))
            # A result's tuple is a list unless its annotation is a tuple.
            if "tuple" not in str(observe(value)) or isinstance(arrived, tuple) or annotation in dict(MODELS):
                assert observe(arrived) == observe(value), annotation


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "rabbitmq"], indirect=True)
async def test_models_keep_their_details_through_each_broker_and_through_workflows(make_app, setup, start_worker):
    app, flows = make_app(**setup), []
    for number, (annotation, [*_, value]) in enumerate(MODELS):
        echo = echo_of(app, annotation, annotation, name=f"echo{number}")

        def look(first, *others, last):
            return observe([first, others, last])

        def look_at_all(*values):
            return observe(values)

        look.__annotations__ = {"first": list[annotation], "others": annotation, "last": annotation}
        look_at_all.__annotations__ = {"values": annotation}
        look, look_at_all = app.task(f"look{number}")(look), app.task(f"all{number}")(look_at_all)
        joined = chain(echo.s(value), group(echo.s(), echo.si(value)), look.s(value, last=value))
        flows.append((await joined.adelay(), look([value, value], value, last=value)))
        flows.append((await (echo.s(value) | look_at_all.s(value)).adelay(), look_at_all(value, value)))
    await start_worker(app)
    for flow, direct in flows:
        assert await flow.aget(60) == direct
