import os

from django.db import transaction

from bullwork import current
from bullwork.integrations.django import task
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
