"""Real transactions on the project's real database, with a real worker. It fails by raising."""

import os
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import django
from asgiref.sync import async_to_sync
from django.db import connection, transaction

from bullwork import chain
from bullwork.integrations.django import get_app
from store import tasks
from store.models import Note

app = get_app()

if django.VERSION >= (6, 0):
    from django.tasks import task

    @task
    def negate(x):
        return -x


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def enqueue_in_every_way():
    """Gives what reads each result, and the value to expect."""
    jobs = [
        tasks.add.delay(0, 2),
        async_to_sync(tasks.add.adelay)(1, 1),
        *tasks.add.delay_many([(1, 2)]),
        chain(tasks.add.s(1, 1), tasks.add.s(2)).delay(),
        app.send("report", {"title": "q1"}),
    ]
    reads = [lambda job=job: job.get(60) for job in jobs]
    if django.VERSION >= (6, 0):
        results = [negate.enqueue(1), async_to_sync(negate.aenqueue)(1)]
        reads += [lambda result=result: negate.get_result(result.id).return_value for result in results]
    return list(zip(reads, [2, 2, 3, 4, "Q1", -1, -1], strict=False))


def pending():
    return app.queue().counts()["pending"]


def main():
    with rolled_back():
        enqueue_in_every_way()
    with transaction.atomic():
        Note.objects.create(text="first")
        with rolled_back():
            enqueue_in_every_way()
        expected = enqueue_in_every_way()
        assert pending() == 0 and app.workflows() == []
    assert pending() == len(expected) and len(app.workflows()) == 1

    transaction.set_autocommit(False)
    tasks.add.delay(0, 0)
    transaction.rollback()
    transaction.set_autocommit(True)
    assert pending() == len(expected)

    async def as_in_a_notebook():
        with patch.dict(os.environ, DJANGO_ALLOW_ASYNC_UNSAFE="1"):
            with rolled_back():
                tasks.add.delay(0, 0)
            connection.close()

    connection.close()  # The pool may have only one.
    async_to_sync(as_in_a_notebook)()
    assert pending() == len(expected)

    sync_calls = tasks.call_sync_forms.delay()
    in_a_process = tasks.in_a_process.delay()

    durable = tasks.fulfil.delay("a")

    connection.close()
    subprocess.run([sys.executable, "manage.py", "bullwork_worker", "--burst"], check=True)
    assert [read() for read, _ in expected] == [value for _, value in expected]
    assert in_a_process.get(60)[1] >= 1
    assert (durable.get(60), Note.objects.count(), app.dead_letters()) == ("aa", 10, [])
    assert sync_calls.get(60) == 2
