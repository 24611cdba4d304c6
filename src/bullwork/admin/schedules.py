"""What any process may do to schedules. Workers read each entry as they fire it, so none has to be told.

An action that is given the snapshot `seen` raises JobConflict if the schedule has changed since. It compares the
snapshot with the very entry that its compare-and-set replaces, so no other change can come in between.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from msgspec.structs import replace

from bullwork.client.job import Job
from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidArguments, InvalidOption, JobConflict, ScheduleNotFound, did_you_mean
from bullwork.model.message import new_id
from bullwork.schedule import calls, endings, listing, runs, state
from bullwork.schedule.definition import Schedule
from bullwork.schedule.listing import ScheduleInfo, SchedulePage, View
from bullwork.schedule.state import Entry, LastRun, Row
from bullwork.support import checks
from bullwork.workflow.handle import Workflow


class Schedules:
    def __init__(self, app: Runtime, own: Mapping[str, Schedule]) -> None:
        """`own` holds the schedules that this process's code declares."""
        self._app = app
        self._own = own
        self._ledger = app.backend.need_ledger("A schedule")

    async def page(self, prefix: str = "", cursor: str | None = None, limit: int | None = None) -> SchedulePage:
        for what, text in (("prefix", prefix), ("cursor", cursor)):
            if text is not None and (not isinstance(text, str) or text.strip()):
                checks.name(what, text)
        limit = None if limit is None else checks.count("limit", limit, least=1)
        self._app.import_tasks()
        return await listing.page(self._app, self._own, (prefix or "").lstrip(), cursor, limit)

    async def info(self, name: str) -> ScheduleInfo:
        view, row = await self._find(name)
        return (await view.infos([row]))[0]

    async def save(self, schedules: Sequence[Schedule]) -> None:
        """Stores the schedules, of which there may be at most `MAX_BATCH`."""
        new = {each.name: (each.definition, _stored_call(each)) for each in schedules}
        view, declared, saved = await self._load(list(new))
        for row in declared:
            if row.name in self._own or view.is_active(row):
                raise InvalidOption(
                    f"The schedule {row.name!r} is declared in code, which a saved one cannot replace. "
                    "Choose another name, or remove its app.schedule() and deploy that first."
                )

        def change(row: Row) -> Entry:
            definition, call = new[row.name]
            entry = row.entry.with_definition(definition, view.now) if row.entry else Entry(definition, view.now, 0)
            return replace(entry, call=call).indexed()

        await state.update(self._ledger, saved, change)

    async def delete(self, name: str, seen: ScheduleInfo | None = None) -> bool:
        view, [declared], [saved] = await self._load([name := _checked_name(name)])
        if saved.stored is None and (name in self._own or view.is_active(declared)):
            raise InvalidOption(
                f"The schedule {name!r} is declared in code, so workers would bring it back. "
                "Pause it, or remove its app.schedule()."
            )
        row = saved if saved.stored is not None else declared
        found = row.stored is not None
        while row.stored is not None:
            _require_unchanged(view, row, seen)
            if await state.swap(self._ledger, [(row, None)]):
                break
            [row], _ = await state.load(self._ledger, [row])
        return found

    async def set_paused(self, name: str, paused: bool, seen: ScheduleInfo | None = None) -> None:
        view, found = await self._find(name)

        def change(row: Row) -> Entry | None:
            # This comes first, since it may be this call's own change, if the reply to its write was lost.
            if row.entry and row.entry.paused == paused:
                return row.entry
            _require_unchanged(view, row, seen)
            if row.entry is None and (found.entry or not paused):
                return None
            # Ticks that fell during a pause do not count as missed, so they are not made up later.
            entry = replace(entry := view.entry_of(row), paused=paused, through=max(entry.through, view.now))
            return entry.indexed() if row.is_saved else entry

        await state.update(self._ledger, [found], change)

    async def run(self, name: str, seen: ScheduleInfo | None = None) -> Job[Any] | Workflow[Any]:
        """With `seen`, it also refuses if the schedule has run since."""
        view, row = await self._find(name)
        due = runs.Due(row, self._call_of(view, row), [view.now], salt=new_id())
        async with self._reserving(view, due, seen) if seen else nullcontext():
            if isinstance(run := (await runs.enqueue(self._app, [due]))[row.name], Exception):
                raise run
        await state.update(
            self._ledger,
            [row],
            lambda now: None if row.entry and not now.entry else runs.with_run(view.entry_of(now), run),
        )
        # If the run ended before it was recorded as the last run, its worker could not record how it ended.
        found = await endings.look_up(self._app, [run])
        await endings.record_endings(self._app, {Row(row.name, row.is_saved): list(found.values())})
        return Workflow(self._app, run.id) if run.queue is None else Job(self._app, run.id, run.queue)

    @asynccontextmanager
    async def _reserving(self, view: View, due: runs.Due, seen: ScheduleInfo) -> AsyncIterator[None]:
        """Records the run as the last one before it is enqueued, so that only one of two like requests goes on."""
        before = view.entry_of(due.row)
        queue = before.definition.queue
        run = LastRun(view.now, runs.run_id(self._app, due.row.name + due.salt, view.now, is_workflow=not queue), queue)

        def reserve(row: Row) -> Entry:
            _require_unchanged(view, row, seen)
            entry = view.entry_of(row)
            # It finds its own run if the reply to its write was lost.
            if (entry.last and entry.last.id) not in (seen.last_id, run.id):
                raise JobConflict("The schedule has run since it was shown, so it was not run again.")
            return replace(entry, last=run)

        def release(row: Row) -> Entry | None:
            return replace(row.entry, last=before.last) if row.entry and row.entry.last == run else row.entry

        await state.update(self._ledger, [due.row], reserve)
        try:
            yield
        except Exception:
            await state.update(self._ledger, (await state.load(self._ledger, [due.row]))[0], release)
            raise

    def _call_of(self, view: View, row: Row) -> calls.Call:
        stored, own = view.entry_of(row).call, None if row.is_saved else self._own.get(row.name)
        if own and not (stored and view.is_active(row)):
            return calls.call_of(own.call)
        if stored is None:
            raise InvalidOption(
                f"The call of the schedule {row.name!r} is not in the store, because it is large or its workers "
                "are of an earlier release. Run it through the app that declares it."
            )
        call: calls.Call = calls.decode(stored)
        return call

    async def _load(self, names: Sequence[str]) -> tuple[View, list[Row], list[Row]]:
        """Returns a view, and for each name the row of a declared schedule and the row of a saved one."""
        rows, now = await state.load(self._ledger, [Row(name, kind) for kind in (False, True) for name in names])
        declared = rows[: len(names)]
        declarers = await state.declarers(self._ledger) if any(row.entry for row in declared) else {}
        return View(self._app, self._own, declarers, now), declared, rows[len(names) :]

    async def _find(self, name: str) -> tuple[View, Row]:
        view, [declared], [saved] = await self._load([name := _checked_name(name)])
        if saved.entry is None:
            self._app.import_tasks()
        if (row := view.chosen(declared, saved)) is None:
            hint = did_you_mean(name, self._own)
            raise ScheduleNotFound(f"There is no schedule {name!r} in namespace {self._app.namespace!r}.{hint}")
        return view, row


def _require_unchanged(view: View, row: Row, seen: ScheduleInfo | None) -> None:
    if seen is not None and view.has_changed(row, seen):
        raise JobConflict("Nothing was done: the schedule has changed since it was shown.")


def _checked_name(name: object) -> str:
    return checks.name("A schedule's name", name)


def _stored_call(schedule: Schedule) -> bytes:
    if len(call := calls.encode(calls.call_of(schedule.call))) > calls.MAX_BYTES:
        raise InvalidArguments(
            f"Schedule {schedule.name!r}: its call takes {len(call):,} bytes, and the limit for a saved one is "
            f"{calls.MAX_BYTES:,}. Save the call of a task that loads the data, or that starts the workflow."
        )
    return call
