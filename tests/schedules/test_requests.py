"""`app.schedule()` where no worker would learn of it."""

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from bullwork import InvalidOption


@pytest.fixture
def app(make_app):
    return make_app("memory://")


@pytest.fixture
def declare(app):
    @app.task
    def digest() -> None: ...

    return lambda request=None: app.schedule("digest", digest.s(), every=60)


def test_it_is_refused_in_a_wsgi_request_but_not_in_a_module_that_one_imports(app, declare):
    def site(environ, start_response):
        environ["view"]()

    with pytest.raises(InvalidOption, match=r"would never fire.*app\.save_schedule\(\)"):
        site({"view": declare}, None)
    site({"view": lambda: exec("declare()", {"declare": declare})}, None)
    assert list(app.declared_schedules) == ["digest"]


@pytest.mark.parametrize("path", ["/sync", "/async"])
async def test_it_is_refused_in_an_asgi_request(declare, path):
    async def view(request):
        declare()

    site = Starlette(routes=[Route("/sync", declare), Route("/async", view)])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(site), base_url="http://site") as client:
        with pytest.raises(InvalidOption, match="would never fire"):
            await client.get(path)


async def test_a_job_that_declares_one_gets_a_warning(app, declare, caplog):
    @app.task
    async def subscribe() -> None:
        declare()

    await subscribe.adelay()
    await app.worker(burst=True).run()
    assert "fires only in workers that run this" in caplog.text


async def test_a_job_may_import_another_service_that_declares_its_own(app, declare, make_app, caplog):
    caller = make_app("memory://")

    @caller.task
    async def use_other_service() -> None:
        exec("declare()", {"declare": declare})

    await use_other_service.adelay()
    await caller.worker(burst=True).run()
    assert list(app.declared_schedules) == ["digest"]
    assert "digest" not in caplog.text


def test_a_request_may_build_the_app_with_a_function_that_workers_call_too(make_app):
    def site(environ, start_response):
        app = make_app("memory://")

        @app.task
        def digest() -> None: ...

        app.schedule("digest", digest.s(), every=60)
        return app

    assert list(site({}, None).declared_schedules) == ["digest"]
