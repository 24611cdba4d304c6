"""Headless Chromium on a real dashboard. Any script error or breach of the content security policy fails a test."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard import conftest as shared
from tests.support.server_base import find_program

expect.set_options(timeout=30_000)

serve, tasks = shared.serve, shared.tasks


# One for all of this folder's tests in a process, but not for the session: while Playwright is open it holds the
# thread's event loop, which async tests need.
@pytest.fixture(scope="package")
def browser():
    program = find_program("chromium", "chromium-browser", setting="BULLWORK_TEST_CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def app(request, make_app, tmp_path):
    """On SQLite, unless the test is marked with `on_setups`."""
    if "setup" in request.fixturenames:
        return make_app(**request.getfixturevalue("setup"))
    return make_app(f"sqlite:///{tmp_path}/jobs.db")


@pytest.fixture
def served(app, tasks, serve):
    return serve(app)


@pytest.fixture
def page(browser, serve):
    context = browser.new_context(viewport={"width": 1280, "height": 800}, locale="en-GB")
    page, problems = context.new_page(), []

    def on_console(message):
        # The browser also logs each refused or failed request, and the tests cause those on purpose.
        if message.type == "error" and "Failed to load resource" not in message.text:
            problems.append(message.text)

    page.on("console", on_console)
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or problems.append(sent.url))
    yield page
    context.close()
    assert problems == []


@pytest.fixture
def visit(page, served):
    """Opens a page, and waits until it is drawn under this heading."""

    def open(route, heading):
        page.goto(f"{served.url}#/{route}")
        expect(page.locator("#page[aria-busy=false] h1")).to_contain_text(heading)
        return page.locator("main")

    return open
