"""The app of the soak's workers."""

import asyncio
import ctypes
import itertools
import json
import os
from pathlib import Path

from benchmarks.soak import durable, ledger
from bullwork import App, Retry, current

_SETTINGS = json.loads(os.environ["SOAK_SETTINGS"])
_FOLDER = Path(_SETTINGS.pop("folder"))
_pen = ledger.Pen(_FOLDER)
_runs = itertools.count()

app = App(**_SETTINGS)
durable.declare(app, ledger.Pen(_FOLDER, durable.SUFFIX), lambda: ledger.new_run(next(_runs)))


@app.task("work", retries=1)
async def work(number: int, seconds: float = 0) -> int:
    run = ledger.new_run(next(_runs))
    if number % 199 == 0 and not current().retries:
        _pen.write(ledger.RETRYING, number, run)
        raise Retry(countdown=0.2)
    _pen.write(ledger.STARTED, number, run)
    if seconds:
        await asyncio.sleep(seconds)
    return run


@app.task("limited", retries=1, max_concurrency=2, rate_limit="200/s", limit_key="key")
async def limited(number: int, key: int, seconds: float = 0) -> int:
    return await work.function(number, seconds)


@app.task("hold_gil")
def hold_gil(seconds: float) -> None:
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))


@app.on_worker
def record_outcomes(worker):
    @worker.on_success
    def record(message, result):
        if "number" in message.data and message.task != "durable":
            _pen.write(ledger.RECORDED, message.data["number"], result.value)
