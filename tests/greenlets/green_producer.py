"""Uses bullwork from many greenlets. The argument says when gevent patches: `first`, `imported` or `used`."""

# ruff: noqa: E402
import sys

if sys.argv[1] != "first":
    import green_tasks

    if sys.argv[1] == "used":
        assert green_tasks.add.delay(1, 1).get(60) == 2

from gevent import monkey

monkey.patch_all()

import os
import resource
import time

import gevent
from green_tasks import add, app, total

import bullwork
from bullwork.support import bridge, native


def together(*calls):
    return [each.get() for each in gevent.joinall([gevent.spawn(call) for call in calls], raise_error=True)]


def many_greenlets():
    app.close()  # So that they also connect all at once.
    # Too few for a connection each.
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    sums = together(*[lambda n=n: (n, add.delay(n, n).get(60)) for n in range(200)])
    assert sorted(sums) == [(n, 2 * n) for n in range(200)]


def a_waiting_get_lets_others_run():
    job = add.using(countdown=600).delay(1, 2)
    waiting = gevent.spawn(job.get, 60)
    assert add.delay(2, 2).get(60) == 4
    assert not waiting.ready()
    assert job.run_now()
    assert waiting.get() == 3


def a_wait_can_be_cut_short():
    job = add.using(queue="unserved").delay(1, 2)
    with gevent.Timeout(0.05, False):
        job.get()
        raise AssertionError
    waiting = gevent.spawn(job.get)
    time.sleep(0)
    waiting.kill()
    try:
        job.get(0.01)
    except TimeoutError:
        return
    raise AssertionError


def a_call_can_be_given_up_before_it_begins():
    add.using(queue="unserved").delay(1, 2)
    busy = native.lock()
    busy.acquire()
    bridge.io_loop().call_soon_threadsafe(busy.acquire)
    sending = gevent.spawn(add.using(queue="unserved").delay, 1, 2)
    gevent.idle()
    sending.kill()
    busy.release()


def events_and_workflows():
    def listen():
        with app.events() as events:
            # A worker takes a moment to learn that someone listens.
            sender = gevent.spawn(keep_sending)
            found = next(event.task for event in events if event.type == "task_succeeded" and event.task == "add")
            sender.kill()
            return found

    def keep_sending():
        while True:
            add.delay(0, 0).get(60)

    def flow():
        return bullwork.chord([add.s(1, 1), add.s(2, 2)], total.s()).delay().get(60)

    assert sorted(together(listen, listen, *[flow] * 5), key=str) == [6] * 5 + ["add"] * 2


def a_forked_child_carries_on():
    if (child := os.fork()) == 0:
        os._exit(add.delay(3, 4).get(60))
    assert add.delay(1, 4).get(60) == 5
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def djangos_orm_runs():
    sys.path.append(os.environ["DJANGO_PACKAGES"])
    import django
    from django.conf import settings
    from django.db import connection

    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
    django.setup()
    with connection.cursor() as cursor:
        assert cursor.execute("SELECT 1").fetchall() == [(1,)]


many_greenlets()
a_waiting_get_lets_others_run()
a_wait_can_be_cut_short()
a_call_can_be_given_up_before_it_begins()
events_and_workflows()
a_forked_child_carries_on()
djangos_orm_runs()
print("done")
