import contextvars
import decimal

import pytest


@pytest.fixture
def app(make_app):
    return make_app("memory://")


@pytest.mark.parametrize("precision", [28, 9])
async def test_no_job_or_hook_changes_anothers_arithmetic_or_the_programs(app, precision):
    seen = []

    def meddle(*_):
        seen.append(decimal.getcontext().prec)
        decimal.getcontext().prec = 3

    worker = app.worker(burst=True)
    worker.on_success(meddle)
    app.task(meddle).delay_many([()] * 3)
    with decimal.localcontext(prec=precision) as own:
        await worker.run()
    assert (seen, own.prec) == ([precision] * 6, precision)


async def test_a_job_that_waited_for_another_does_not_inherit_its_context(app):
    variable, seen = contextvars.ContextVar("variable", default="clean"), []

    @app.task(max_concurrency=1)
    async def limited():
        seen.append(variable.get())
        variable.set("dirty")

    limited.delay_many([()] * 10)
    await app.worker(burst=True, concurrency=4).run()
    assert seen == ["clean"] * 10
