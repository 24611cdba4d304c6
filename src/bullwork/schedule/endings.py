"""Records with each schedule how its last run ended, so that this is known after the run's job has expired."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from bullwork.brokers.slicing import grouped
from bullwork.client.runtime import Runtime
from bullwork.errors import JobNotFound
from bullwork.model.message import ErrorInfo, Record, State
from bullwork.schedule import state
from bullwork.schedule.runs import WAITER_PREFIX, run_id
from bullwork.schedule.state import Ending, Entry, LastRun, Row
from bullwork.workflow.handle import Workflow
from bullwork.workflow.step_owner import StepOwner

_LONGEST_ERROR = 300


def _row_of(waiter: str) -> Row:
    kind, _, name = waiter.removeprefix(WAITER_PREFIX).partition(":")
    return Row(name, kind == "saved")


def _ending(id: str, state: State, error: ErrorInfo | None) -> Ending:
    return Ending(id, state, (error.type[:_LONGEST_ERROR], error.message[:_LONGEST_ERROR]) if error else None)


async def look_up(app: Runtime, runs: Sequence[LastRun]) -> dict[str, Ending]:
    """Returns the current state of each run that is still stored, by its id. That state may not be final."""
    found: dict[str, Ending] = {}
    for queue, ids in grouped((run.queue, run.id) for run in runs).items():
        if queue is not None:
            records = filter(None, await app.backend.need_jobs("A schedule").get(queue, ids))
            found.update({each.message.id: _ending(each.message.id, each.state, each.error) for each in records})
            continue
        for id in ids:
            with suppress(JobNotFound):
                info = await Workflow(app, id).ainfo()
                found[id] = _ending(id, info.state, info.error)
    return found


async def record_endings(app: Runtime, endings: Mapping[Row, Sequence[Ending]]) -> None:
    """Stores with each schedule how its latest run ended. Endings of earlier runs are ignored."""

    def change(row: Row) -> Entry | None:
        if (entry := row.entry) is None:
            return None
        known = {each.id: each for each in (entry.ended, *endings[Row(row.name, row.is_saved)]) if each}
        # A run can end before its worker has marked it as enqueued.
        is_workflow = entry.definition.queue is None
        latest = [run_id(app, row.name, tick, is_workflow=is_workflow) for tick in entry.owed[-1:]]
        latest += [entry.last.id] if entry.last else []
        ending = next((known[id] for id in latest if id in known), None)
        return replace(entry, ended=ending) if ending and ending.state.is_final else entry

    ledger = app.backend.need_ledger("A schedule")
    await state.update(ledger, (await state.load(ledger, list(endings)))[0], change)


class ScheduleOwner(StepOwner):
    """Records how the runs of schedules end. It passes all other endings on through `super()`."""

    async def jobs_ended(self, records: Sequence[Record]) -> None:
        endings: dict[Row, list[Ending]] = defaultdict(list)
        others = []
        for record in records:
            if (waiter := record.message.options.follow_up or "").startswith(WAITER_PREFIX):
                endings[_row_of(waiter)].append(_ending(record.message.id, record.state, record.error))
            else:
                others.append(record)
        if endings:
            await record_endings(self._app, endings)
        if others:
            await super().jobs_ended(others)

    async def workflow_changed(self, waiter: str, id: str) -> None:
        if not waiter.startswith(WAITER_PREFIX):
            await super().workflow_changed(waiter, id)
        elif found := await look_up(self._app, [LastRun(0, id, None)]):
            await record_endings(self._app, {_row_of(waiter): [found[id]]})
