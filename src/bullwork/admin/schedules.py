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
from bullwork.schedule import calls, listing, runs, state
from bullwork.schedule.definition import Schedule
from bullwork.schedule.listing import ScheduleInfo, SchedulePage, View
from bullwork.schedule.state import Entry, LastRun, Slot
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
        view, slot = await self._find(name)
        return (await view.infos([slot]))[0]

    async def save(self, schedules: Sequence[Schedule]) -> None:
        """Stores the schedules, of which there may be at most `MAX_BATCH`."""
        new = {each.name: (each.definition, _stored_call(each)) for each in schedules}
        view, declared, saved = await self._load(list(new))
        for slot in declared:
            if slot.name in self._own or view.is_active(slot):
                raise InvalidOption(
                    f"The schedule {slot.name!r} is declared in code, which a saved one cannot replace. "
                    "Choose another name, or remove its app.schedule() and deploy that first."
                )

        def change(slot: Slot) -> Entry:
            definition, call = new[slot.name]
            entry = slot.entry.with_definition(definition, view.now) if slot.entry else Entry(definition, view.now, 0)
            return replace(entry, call=call).indexed()

        await state.update(self._ledger, saved, change)

    async def delete(self, name: str, seen: ScheduleInfo | None = None) -> bool:
        view, [declared], [saved] = await self._load([name := _checked_name(name)])
        if saved.stored is None and (name in self._own or view.is_active(declared)):
            raise InvalidOption(
                f"The schedule {name!r} is declared in code, so workers would bring it back. "
                "Pause it, or remove its app.schedule()."
            )
        slot = saved if saved.stored is not None else declared
        found = slot.stored is not None
        while slot.stored is not None:
            _require_unchanged(view, slot, seen)
            if await state.swap(self._ledger, [(slot, None)]):
                break
            [slot], _ = await state.load(self._ledger, [slot])
        return found

    async def set_paused(self, name: str, paused: bool, seen: ScheduleInfo | None = None) -> None:
        view, found = await self._find(name)

        def change(slot: Slot) -> Entry | None:
            _require_unchanged(view, slot, seen)
            if (slot.entry is None and (found.entry or not paused)) or view.entry_of(slot).paused == paused:
                return slot.entry
            # Ticks that fell during a pause do not count as missed, so they are not made up later.
            entry = replace(entry := view.entry_of(slot), paused=paused, through=max(entry.through, view.now))
            return entry.indexed() if slot.is_saved else entry

        await state.update(self._ledger, [found], change)

    async def run(self, name: str, seen: ScheduleInfo | None = None) -> Job[Any] | Workflow[Any]:
        """With `seen`, it also refuses if the schedule has run since."""
        view, slot = await self._find(name)
        due = runs.Due(slot, self._call_of(view, slot), [view.now], salt=new_id())
        async with self._reserving(view, due, seen) if seen else nullcontext():
            if isinstance(run := (await runs.enqueue(self._app, [due]))[slot.name], Exception):
                raise run
        await state.update(
            self._ledger,
            [slot],
            lambda now: None if slot.entry and not now.entry else runs.with_run(view.entry_of(now), run),
        )
        # If the run ended before it was recorded as the last run, its worker could not record how it ended.
        endings = await runs.look_up(self._app, [run])
        await runs.record_endings(self._app, {Slot(slot.name, slot.is_saved): list(endings.values())})
        return Workflow(self._app, run.id) if run.queue is None else Job(self._app, run.id, run.queue)

    @asynccontextmanager
    async def _reserving(self, view: View, due: runs.Due, seen: ScheduleInfo) -> AsyncIterator[None]:
        """Records the run as the last one before it is enqueued, so that only one of two like requests goes on."""
        before = view.entry_of(due.slot)
        queue = before.definition.queue
        run = LastRun(
            view.now, runs.run_id(self._app, due.slot.name + due.salt, view.now, is_workflow=not queue), queue
        )

        def reserve(slot: Slot) -> Entry:
            _require_unchanged(view, slot, seen)
            entry = view.entry_of(slot)
            # It finds its own run if the reply to its write was lost.
            if (entry.last and entry.last.id) not in (seen.last_id, run.id):
                raise JobConflict("The schedule has run since it was shown, so it was not run again.")
            return replace(entry, last=run)

        def release(slot: Slot) -> Entry | None:
            return replace(slot.entry, last=before.last) if slot.entry and slot.entry.last == run else slot.entry

        await state.update(self._ledger, [due.slot], reserve)
        try:
            yield
        except Exception:
            await state.update(self._ledger, (await state.load(self._ledger, [due.slot]))[0], release)
            raise

    def _call_of(self, view: View, slot: Slot) -> calls.Call:
        stored, own = view.entry_of(slot).call, None if slot.is_saved else self._own.get(slot.name)
        if own and not (stored and view.is_active(slot)):
            return calls.call_of(own.call)
        if stored is None:
            raise InvalidOption(
                f"The call of the schedule {slot.name!r} is not in the store, because it is large or its workers "
                "are of an earlier release. Run it through the app that declares it."
            )
        call: calls.Call = calls.decode(stored)
        return call

    async def _load(self, names: Sequence[str]) -> tuple[View, list[Slot], list[Slot]]:
        """Returns a view, and for each name the slot of a declared schedule and the slot of a saved one."""
        slots, now = await state.load(self._ledger, [Slot(name, kind) for kind in (False, True) for name in names])
        declared = slots[: len(names)]
        declarers = await state.declarers(self._ledger) if any(slot.entry for slot in declared) else {}
        return View(self._app, self._own, declarers, now), declared, slots[len(names) :]

    async def _find(self, name: str) -> tuple[View, Slot]:
        view, [declared], [saved] = await self._load([name := _checked_name(name)])
        if saved.entry is None:
            self._app.import_tasks()
        if (slot := view.chosen(declared, saved)) is None:
            hint = did_you_mean(name, self._own)
            raise ScheduleNotFound(f"There is no schedule {name!r} in namespace {self._app.namespace!r}.{hint}")
        return view, slot


def _require_unchanged(view: View, slot: Slot, seen: ScheduleInfo | None) -> None:
    if seen is not None and view.has_changed(slot, seen):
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
