import asyncio

from django.db import connection
from django.tasks import task

from bullwork.integrations.django import get_app
from shop.models import Note

# Asked for while this module loads, and the URLs import this module.
app = get_app()
connections_used = []


class OutOfStock(Exception):
    pass


@task
def add(x, y):
    return x + y


@task(backend="immediate")
def elsewhere():
    return "here"


@task
def sell_out():
    raise OutOfStock("none left\nat all")


@task(takes_context=True)
def flaky(context, succeed_at):
    if context.attempt < succeed_at:
        raise ValueError(f"attempt {context.attempt}")
    return [context.attempt, context.task_result.id, context.task_result.status]


@task
async def hang():
    await asyncio.sleep(60)


@task
def write(text, leave_a_transaction_open=False):
    note = Note.objects.create(text=text)
    connections_used.append(connection.connection)
    if leave_a_transaction_open:
        connection.set_autocommit(False)
    return note.pk


@task(takes_context=True)
async def awrite(context, text):
    note = await Note.objects.acreate(text=text)
    return note.text, context.attempt


@task(takes_context=True)
def log_in(context, user, password, *tokens):
    return [user, password, *tokens]
