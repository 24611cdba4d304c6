"""Reads the result of a step, or puts together that of a group."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec import Raw

from bullwork.errors import JobNotFound
from bullwork.serialization import codec, notes
from bullwork.serialization.notes import Note
from bullwork.workflow.store import StoredWorkflow, unpack_result


async def result_of(stored: StoredWorkflow, key: str, read: Callable[[str, bytes], Any]) -> Any:
    """`read` makes a step's value from its task's name and its JSON."""
    return (await _results(stored, [key], read))[0]


async def as_json(stored: StoredWorkflow, keys: list[str]) -> AsyncIterator[dict[str, bytes | codec.CodecError]]:
    """The nodes' results, up to 16 MiB of them at a time. An error stands for one that no job's data could hold."""
    total = 0

    def read(task: str, value: bytes) -> bytes:
        nonlocal total
        json = value.rstrip()
        # Notes shrink to almost nothing once they are joined, so they count only enough to bound the memory used.
        total += len(json) + (len(value) - len(json)) // 16
        if total > codec.MAX_BYTES:
            raise codec.CodecError("they take over 16 MiB as JSON. Store them elsewhere and return references")
        return value

    left = [keys] if keys else []
    while left:
        some, total = left.pop(), 0
        try:
            yield dict(zip(some, map(_joined, await _results(stored, some, read)), strict=True))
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


async def _results(stored: StoredWorkflow, keys: list[str], read: Callable[[str, bytes], Any]) -> list[Any]:
    found: dict[str, Any] = {}
    async for values in stored.values(stored.done, [key for key in keys if key.isdigit()]):
        found.update((key, read(*unpack_result(value))) for key, value in values if value is not None)
    # One level of nesting at a time, so that many small groups take few reads.
    if joins := await stored.all_nodes([key for key in keys if not key.isdigit()]):
        members = iter(await _results(stored, [key for join in joins.values() for key in join.members or ()], read))
        found.update((key, [next(members) for _ in join.members or ()]) for key, join in joins.items())
    if len(found) < len(keys):
        raise JobNotFound(f"The results of workflow {stored.id!r} have expired.")
    return [found[key] for key in keys]
