"""Durable jobs: handlers that can stop and go on, because what they have done is stored with the job.

A job that resumes runs its handler again from the top. Each step, wait and enqueue looks for its own entry in the job's
history (`model/history.py`), and does its work only if there is none.

- `recorder` is one run's copy of the history. It names calls, stores entries, and decides when the job is suspended.
- `steps` has `@app.step`, and `journal` has `sleep`, `receive` and `call`, with the guard around a durable handler.
- `children` starts child jobs and workflows, reports their endings to the parent, and revokes them with it. It is
  called by `owner` when a job ends or is revoked, and by `service` in the worker.
- `digests` compares a call's arguments between runs.

A waiting job is an ordinary delayed job, so there is no index or timer here. `brokers/contracts/histories.py` says how
an entry wakes it, and `client/history.py` reads and signals from outside.
"""

from typing import TYPE_CHECKING

from bullwork.support import exports

if TYPE_CHECKING:
    from bullwork.durable.steps import AsyncStep, Step, StepKeywords, SyncStep
else:
    __getattr__ = exports.on_first_use(__name__, {"steps": ["AsyncStep", "Step", "StepKeywords", "SyncStep"]})

__all__ = ["AsyncStep", "Step", "StepKeywords", "SyncStep"]
