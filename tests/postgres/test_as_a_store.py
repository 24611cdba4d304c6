"""RabbitMQ carries the jobs, and PostgreSQL keeps their states."""

from tests.postgres.tour import tour


async def test_everything_works(rabbit_server, postgres_url, make_app, start_worker):
    await tour(make_app(rabbit_server.url, results=postgres_url), start_worker)
