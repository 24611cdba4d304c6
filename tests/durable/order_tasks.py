"""An order's job, whose worker can be made to die or freeze at any point. All that runs is noted in a file."""

import os
import signal
from pathlib import Path

from bullwork import App, Signal, current

app = App(os.environ["TEST_URL"], namespace=os.environ["TEST_NAMESPACE"], visibility_timeout=1)
approved = Signal("approved", int)


def reach(point, order):
    """A file named after the point says what to do to the worker, the first time that it gets there."""
    with open("ran", "a") as ran:
        print(order, point, file=ran)
    trap = Path(f"{order} {point}")
    if trap.exists():
        number = int(trap.read_text())
        trap.unlink()
        # To this thread. Sent to the process, a stop may come only after this thread has stored its step.
        signal.raise_signal(number)


@app.step(name="work")
def work(order: str, what: str) -> str:
    reach(f"in {what}", order)
    return f"{what} by {os.getpid()}" if order == "frozen" else what


@app.task(name="ship")
def ship(order: str) -> str:
    return work(order, "ship")


def fulfil(order: str) -> list[str | int]:
    job = current()
    done = [work(order, "charge")]
    reach("after charge", order)
    job.sleep(0.01)
    reach("after sleep", order)
    done.append(job.receive(approved))
    reach("after signal", order)
    done.append(work(order, "pack"))
    done.append(job.call(ship.si(order)))
    reach("after child", order)
    return [*done, work(order, "mail")]


in_thread = app.task(name="in_thread", durable=True)(fulfil)

if os.environ.get("TEST_POOL"):
    in_process = app.task(name="in_process", durable=True, executor="process")(fulfil)

    @app.task(name="async_in_process", durable=True, executor="process")
    async def async_in_process() -> int:
        await current().asleep(0.01)
        return await current().areceive(approved)


if __name__ == "__main__":
    import asyncio

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(app.worker(concurrency=4).run())
