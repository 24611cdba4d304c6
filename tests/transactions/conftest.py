import sqlite3
from contextlib import AsyncExitStack, closing

import pytest

from bullwork.model.message import State
from tests.support.postgres import run_sql
from tests.transactions import users


class Shop:
    """An app whose queue is in the database that holds its orders."""

    def __init__(self, app, url):
        self.app, self.url = app, url

        @app.task
        async def confirm(order: int, note: str = "") -> int:
            return order

        @app.task(queue="reports")
        async def total(orders: list[int]) -> int:
            return sum(orders)

        self.confirm, self.total = confirm, total
        self.sql("CREATE TABLE orders (number integer)")

    def sql(self, statement):
        if not self.url.startswith("sqlite"):
            return run_sql(self.url, statement)
        with closing(sqlite3.connect(users.path_of(self.url), timeout=60, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    def orders(self):
        return sorted(number for (number,) in self.sql("SELECT number FROM orders"))

    def jobs(self):
        """The orders that have a job waiting."""
        return sorted(job.data["order"] for job in self.app.queue().jobs(State.PENDING, limit=1000))


@pytest.fixture
def kind():
    """Parametrize this with names from `users.KINDS`."""
    return "sqlite3"


@pytest.fixture
def url(request, kind, tmp_path):
    return f"sqlite:///{tmp_path / 'shop.db'}" if kind in users.SQLITE else request.getfixturevalue("postgres_url")


@pytest.fixture
def shop(app, url):
    return Shop(app, url)


@pytest.fixture
async def connect(shop, kind):
    async with AsyncExitStack() as stack:
        yield lambda url=shop.url, **options: stack.enter_async_context(
            users.entered(users.KINDS[kind](url, **options))
        )


@pytest.fixture
async def user(connect):
    return await connect()
