import os
from functools import partial

from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.db import transaction

from bullwork import Failure, current
from bullwork.integrations.django import step, task
from store.models import Note


@task
def add(x: int, y: int) -> int:
    return x + y


@task(retries=5, time_limit=50)
def flaky(succeed_at: int) -> int:
    if current().retries + 1 < succeed_at:
        raise ValueError("not yet")
    return current().retries + 1


@task
def write(text: str) -> int:
    Note.objects.create(text=text)
    return Note.objects.count()


@task
async def awrite(text: str) -> int:
    await Note.objects.acreate(text=text)
    return await Note.objects.acount()


@task
def write_twice(text: str) -> None:
    with transaction.atomic(durable=True):
        write.delay(f"{text} 1")
        write.delay_on_commit(f"{text} 2")


@task(executor="process")
def in_a_process() -> tuple[int, int]:
    return os.getpid(), Note.objects.count()


@step
def place(text: str) -> int:
    with transaction.atomic():
        write.delay(f"{text} with its row")
        return Note.objects.create(text=text).pk


@task(durable=True)
def fulfil(text: str) -> str:
    note = place(text)
    write.delay(f"{text} once")
    write.delay_on_commit(f"{text} once more")
    with transaction.atomic():
        write.delay_on_commit(f"{text} after a block")
    transaction.on_commit(partial(write.delay, f"{text} from a callback"))
    return Note.objects.get(pk=note).text * current().call(add.si(1, 1))


async def count_refusals(*calls):
    refusals = 0
    for call in calls:
        try:
            call()
        except SynchronousOnlyOperation:
            refusals += 1
    return refusals


@task(durable=True)
async def call_sync_forms() -> int:
    """They are refused only while the job has a transaction open."""
    calls = partial(write.delay, "on a loop"), partial(write.delay_on_commit, "on a loop too")
    await Note.objects.aget_or_create(text="with a connection")
    refusals = await count_refusals(*calls)
    refusals += await sync_to_async(transaction.atomic()(async_to_sync(count_refusals)))(*calls)
    await current().acall(add.si(1, 1))
    return refusals


@task
def clean_up(failure: Failure) -> None:
    Note.objects.create(text=failure.error.type)


@task(on_error=clean_up)
def fail() -> None:
    raise LookupError
