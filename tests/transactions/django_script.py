"""Run with the URL of a database. Django's settings are for a whole process, so this has its own."""

import asyncio
import sys
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import django
from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import connection, connections, transaction

from bullwork import App, InvalidOption

url = urlsplit(sys.argv[1])
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": url.path[1:]}
if url.scheme != "sqlite":
    database |= {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": url.hostname,
        "PORT": url.port,
        "USER": url.username,
    }
# In debug mode, Django formats each statement with its parameters.
settings.configure(DEBUG=True, DATABASES={"default": database})
django.setup()
app = App(sys.argv[1])


@app.task
def confirm(order: int) -> None: ...


def jobs():
    return sorted(job.data["order"] for job in app.queue().jobs("pending"))


@contextmanager
def rolled_back():
    with suppress(ZeroDivisionError), transaction.atomic():
        yield
        raise ZeroDivisionError


joined = confirm.using(connection=connection)
with rolled_back():
    joined.delay(1)
with transaction.atomic():
    job = joined.using(dedupe_key="100%s").delay(2)
    assert joined.using(dedupe_key="100%s").delay(20) == job
    with rolled_back():
        joined.delay(3)
        async_to_sync(joined.adelay)(3)
    with transaction.atomic():
        confirm.using(connection=connections["default"]).delay_many([(4,), (5,)])
    async_to_sync(joined.adelay)(6)
    assert jobs() == []
assert jobs() == [2, 4, 5, 6], jobs()

joined.delay(7)
asyncio.run(joined.adelay(8))
app.default_connection = lambda: connection
with rolled_back():
    confirm.delay(9)
    app.send(confirm.name, {"order": 9})
    (confirm.si(9) | confirm.si(9)).delay()
with transaction.atomic():
    (confirm.si(10) | confirm.si(11)).delay()
assert jobs() == [2, 4, 5, 6, 7, 8, 10], jobs()

for mistake in (connection.cursor(), connections, transaction.atomic()):
    try:
        confirm.using(connection=mistake).delay(0)
    except InvalidOption as error:
        assert "Pass the connection" in str(error), error
    else:
        raise AssertionError(mistake)
