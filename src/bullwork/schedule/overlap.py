"""For `overlap=False`, finds out whether a schedule's last run is still unfinished."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from bullwork.client.info import JobInfo
from bullwork.client.job import Job
from bullwork.client.runtime import Runtime
from bullwork.errors import JobNotFound
from bullwork.model.message import State
from bullwork.schedule.state import Entry
from bullwork.workflow.handle import Workflow
from bullwork.workflow.snapshots import StepInfo

log = logging.getLogger("bullwork.worker")

#: A run that holds up later ticks gets a warning if no worker has started it this many milliseconds after its tick.
_WARN_AFTER = 60_000


class Overlaps:
    def __init__(self, app: Runtime) -> None:
        self._app = app
        #: By schedule: the run that this worker last warned of.
        self._warned: dict[str, str] = {}

    async def is_running(self, name: str, entry: Entry, now: int) -> bool:
        run, ending = entry.last, entry.last_ending()
        # After any other ending, a replay or a workflow's other steps may be running.
        if run is None or (ending and ending.state is State.SUCCESS):
            self._warned.pop(name, None)
            return False
        steps: Sequence[JobInfo | StepInfo]
        workflow: Workflow[object] = Workflow(self._app, run.id)
        may_warn = now - run.tick >= _WARN_AFTER and self._warned.get(name) != run.id
        try:
            if run.queue is not None:
                steps = [await Job(self._app, run.id, run.queue).ainfo()]
                is_running = not steps[0].state.is_final
            else:
                info = await workflow.ainfo()
                is_running = info.done + info.failed + info.skipped < info.total
                steps = await workflow.asteps(offset=max(info.done - 50, 0)) if is_running and may_warn else []
        except JobNotFound:
            return False
        pending = next((each for each in steps if each.state is State.PENDING), None)
        if may_warn and pending and all(each.state is not State.STARTED for each in steps):
            self._warned[name] = run.id
            log.warning(
                "Schedule %r has overlap=False and cannot fire, because its job %r is still waiting in the queue %r. "
                "Start a worker for that queue, or revoke the job.",
                *(name, pending.id, pending.queue),
            )
        return is_running
