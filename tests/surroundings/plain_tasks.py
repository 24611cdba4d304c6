"""Ordinary Python that minds its surroundings. Each function is a task on every executor."""

import asyncio
import contextlib
import contextvars
import decimal
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

from bullwork import App, Backoff, current

decimal.getcontext().prec = 12
tenant = contextvars.ContextVar("tenant")
FORK = multiprocessing.get_context("fork")


@contextlib.asynccontextmanager
async def lifespan():
    decimal.getcontext().rounding = decimal.ROUND_DOWN
    tenant.set("from the lifespan")
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, lambda: None)
    yield asyncio.get_running_loop()


app = App(lifespan=lifespan)


def everywhere(function, **options):
    async def coroutine():
        return function()

    for name, body, executor in (
        ("loop", coroutine, None),
        ("thread", function, None),
        ("process", function, "process"),
        ("async process", coroutine, "process"),
    ):
        app.task(name=f"{function.__name__} {name}", executor=executor, **options)(body)


def meddle():
    seen = [str(decimal.Decimal(2) / 3), tenant.get()]
    decimal.getcontext().prec = 3
    tenant.set("from a job")
    return seen


def last_attempts():
    current().log(current().is_last_attempt)
    raise ValueError


def signal_state():
    handlers = [signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)]
    return {
        "handlers": handlers == [signal.SIG_DFL, signal.default_int_handler],
        "blocked": len(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "wakeup": signal.set_wakeup_fd(-1),
    }


def childrens_signals():
    with FORK.Pool(1) as pool:
        return pool.apply(signal_state)


def terminate_children():
    """At once, and inside a C call that no Python signal handler could interrupt."""
    children = [FORK.Process(target=sum, args=(range(10**12),)) for _ in range(5)]
    for child in children:
        child.start()
        child.terminate()
    program = subprocess.Popen(["sleep", "60"])
    program.terminate()
    for child in children:
        child.join(10)
        child.kill()
    return [program.wait(10), *(child.exitcode for child in children)]


def exit_a_child():
    if (pid := os.fork()) == 0:
        sys.exit(3)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


for each in (meddle, childrens_signals, terminate_children, exit_a_child):
    everywhere(each)
everywhere(last_attempts, retries=2, backoff=Backoff.none())


@app.task(name="own the process", executor="process")
def own_the_process():
    def ring(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    with contextlib.suppress(TimeoutError):
        time.sleep(60)
    return [
        threading.current_thread() is threading.main_thread(),
        asyncio.run(asyncio.sleep(0, "a loop of its own")),
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001, "the lifespan's loop"), current().resources).result(10),
    ]


@app.task(name="own the process, async", executor="process")
async def own_the_process_async():
    loop, rung = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGUSR2, rung.set)
    os.kill(os.getpid(), signal.SIGUSR2)
    await rung.wait()
    program = await asyncio.create_subprocess_exec("sleep", "60")
    program.terminate()
    return [loop is current().resources, await program.wait()]


class Ballast:
    pass


alive = weakref.WeakSet()


def hold(how: str):
    gc.disable()
    left = len(alive)
    alive.add(ballast := Ballast())
    tenant.set(ballast)
    if how == "error":
        error = ValueError(ballast)
        raise error
    return ballast if how == "unstorable" else [os.getpid(), left]


async def ahold(how: str):
    return hold(how)


app.task(name="hold process", executor="process")(hold)
app.task(name="hold async process", executor="process")(ahold)
