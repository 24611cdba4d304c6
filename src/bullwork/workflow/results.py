"""Reads the result of a step, or puts together that of a group."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec import Raw

from bullwork.errors import JobNotFound
from bullwork.serialization import codec, notes
from bullwork.serialization.notes import Note
from bullwork.workflow import store
from bullwork.workflow.store import Place, StoredWorkflow


async def result_of(stored: StoredWorkflow, key: str, read: Callable[[str, bytes], Any]) -> Any:
    """`read` makes a step's value from its task's name and its JSON. The name is empty for a `Failure`."""
    return (await _results([(stored, key)], read))[0]


async def as_json(places: list[Place]) -> AsyncIterator[dict[Place, bytes | codec.CodecError]]:
    """Yields the nodes' results, up to 16 MiB at a time. A result too large for a job's data comes as an error."""
    total = 0

    def read(task: str, value: bytes) -> bytes:
        nonlocal total
        json = value.rstrip()
        # Notes shrink to almost nothing once they are joined, so they count only enough to bound the memory used.
        total += len(json) + (len(value) - len(json)) // 16
        if total > codec.MAX_BYTES:
            raise codec.CodecError("they take over 16 MiB as JSON. Store them elsewhere and return references")
        return value

    left = [places] if places else []
    while left:
        some, total = left.pop(), 0
        try:
            yield dict(zip(some, map(_joined, await _results(some, read)), strict=True))
        except codec.CodecError as error:
            if len(some) == 1:
                yield {some[0]: error}
            else:
                left += [some[len(some) // 2 :], some[: len(some) // 2]]


def _joined(result: bytes | list[Any]) -> bytes:
    """A step's JSON, or a group's list of its members', with their notes moved to the end."""
    if isinstance(result, bytes):
        return codec.encode(Raw(result))
    members = [notes.detach(each if isinstance(each, bytes) else _joined(each)) for each in result]
    parts = [note for _, note in members]
    note = Note(items=notes.by_position(parts), unvalidated=notes.unvalidated_in(parts))
    return notes.attach(codec.encode([Raw(json) for json, _ in members]), note)


async def _results(places: list[Place], read: Callable[[str, bytes], Any]) -> list[Any]:
    if not places:
        return []
    found: dict[Place, Any] = {}
    steps = [place for place in places if place[1].isdigit()]
    left = iter(steps)
    async for values in store.read(places[0][0].ledger, [(stored.done, key) for stored, key in steps]):
        found.update((at, read(*store.unpack_result(value))) for value, at in zip(values, left, strict=False) if value)
    # One level of nesting at a time, so that many small groups take few reads.
    joins = await store.all_nodes([place for place in places if not place[1].isdigit()])
    members = [(stored, key) for stored, _, join in joins for key in join.members or ()]
    given = await _failures(members, read)
    others = [place for place in members if place not in given]
    given.update(zip(others, await _results(others, read), strict=True))
    found.update(((stored, key), [given[stored, each] for each in join.members or ()]) for stored, key, join in joins)
    if missing := next((place for place in places if place not in found), None):
        raise JobNotFound(f"The results of workflow {missing[0].id!r} have expired.")
    return [found[place] for place in places]


async def _failures(members: list[Place], read: Callable[[str, bytes], Any]) -> dict[Place, Any]:
    """The `Failure` of each member that gives one in place of a result."""
    found: dict[Place, Any] = {}
    if places := [place for place in members if place[0].header.allows_failures]:
        left, entries = iter(places), [(stored.group, store.FAILURE_OF + key) for stored, key in places]
        async for values in store.read(places[0][0].ledger, entries):
            found.update((at, read("", value)) for value, at in zip(values, left, strict=False) if value)
    return found
