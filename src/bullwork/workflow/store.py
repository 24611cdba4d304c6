"""Where workflows are kept in the ledger. The 1 in each name is the format's version.

    <id>            the header, each node by its key, and the marks `revoked` and `ended`
    <id>:done       by step: its task's name and its result
    <id>:setbacks   by step: how it ended, if not well
    <id>:j<n>       the members that have reached a join; its size is the count
    wf1:open        workflows that may still move
    wf1:starting    those whose first steps may not all be enqueued, and since when
    wf1:watched     those whose end takes a review: they had a failure, were revoked, or are large
    wf1:queues      the queues that steps have used
    wf1:patrol      that workflows are in use, when recovery last took a turn, and how far its reviews are

An id is `wf1-<hex>`, and a step's job has the id `<id>.<number>`.
"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from bullwork.brokers.contracts import Write
from bullwork.client.runtime import Runtime
from bullwork.model.message import ErrorInfo, Reason, State
from bullwork.workflow.nodes import Node, Ranges

T = TypeVar("T")

PREFIX = "wf1-"
OPEN, STARTING, WATCHED, QUEUES, PATROL = (
    f"wf1:{name}" for name in ("open", "starting", "watched", "queues", "patrol")
)
HEADER, REVOKED, ENDED = "header", "revoked", "ended"

#: What one call to the store carries, at most; a single larger item goes alone.
SLICE = 500
SLICE_BYTES = 2 * 1024 * 1024

_STEP_ID = re.compile(rf"({PREFIX}[0-9a-f]+)\.(0|[1-9][0-9]{{0,6}})")

encode = msgspec.msgpack.Encoder().encode
decode_node = msgspec.msgpack.Decoder(Node).decode


class Header(msgspec.Struct):
    steps: int
    joins: int
    #: The key of the node that gives the result.
    result: str
    unstored: str | None
    tasks: list[str]
    started_at: float
    #: The `result_ttl` of the process that started it.
    ttl: float
    #: Those of its start, such as a trace. Every step carries them.
    headers: dict[str, str]


class End(msgspec.Struct):
    at: float
    succeeded: bool
    #: The `result_ttl` of the process that ended it.
    ttl: float = 0.0


class StepFailure(msgspec.Struct):
    """How a step ended, other than in success. Its job, while there is one, has the last word."""

    task: str
    queue: str
    state: State
    error: ErrorInfo
    reason: Reason | None
    at: float
    blocks: Ranges
    dead_letter: str | None = None


decode_failure = msgspec.msgpack.Decoder(StepFailure).decode


class StoredWorkflow:
    """One workflow's entries. The attributes are as of the last `load`."""

    header: Header

    def __init__(self, app: Runtime, id: str) -> None:
        self.app, self.id = app, id
        self.ledger = app.backend.need_ledger("A workflow")
        self.jobs = app.backend.need_jobs("A workflow")
        self.done, self.failures = f"{id}:done", f"{id}:setbacks"
        self.channel = f"workflow.{id}"
        self.now = 0.0
        self.revoked_at: float | None = None
        self.end: End | None = None

    async def load(self) -> bool:
        """False if there is no such workflow."""
        if not self.id.startswith(PREFIX):
            return False
        reading = await self.ledger.read([(self.id, (HEADER, REVOKED, ENDED))])
        [[header, revoked, end]], self.now = reading.values, reading.now
        if header is None:
            return False
        self.header = msgspec.msgpack.decode(header, type=Header)
        self.revoked_at = float(revoked) if revoked else None
        self.end = msgspec.msgpack.decode(end, type=End) if end else None
        return True

    def expires_at(self, end: End) -> float:
        """Both the process that started it and the one that ended it have promised a time."""
        return end.at + max(self.header.ttl, end.ttl)

    def job_id(self, key: str) -> str:
        return f"{self.id}.{key}"

    def join(self, key: str) -> str:
        return f"{self.id}:{key}"

    def groups(self) -> list[str]:
        """The one with the header comes last, since it is needed to find the others."""
        return [*(self.join(f"j{n}") for n in range(self.header.joins)), self.done, self.failures, self.id]

    def watch(self) -> Write:
        return Write(WATCHED, {self.id: b"1"})

    async def values(self, group: str, keys: Sequence[str]) -> AsyncIterator[list[tuple[str, bytes | None]]]:
        """In slices, each sized by the values of the one before."""
        at, size = 0, 8
        while some := keys[at : at + size]:
            values = await self.ledger.get(group, *some)
            yield list(zip(some, values, strict=True))
            largest = max(len(value or b".") for value in values)
            at, size = at + size, max(1, min(8 * size, SLICE, SLICE_BYTES // largest))

    async def nodes(self, keys: Sequence[str]) -> AsyncIterator[dict[str, Node]]:
        async for values in self.values(self.id, keys):
            yield {key: decode_node(value) for key, value in values if value is not None}

    async def all_nodes(self, keys: Sequence[str]) -> dict[str, Node]:
        return {key: node async for nodes in self.nodes(keys) for key, node in nodes.items()}

    async def count_done(self) -> int:
        return await self.ledger.size(self.done)

    async def wake_waiters(self) -> None:
        if await self.app.backend.bus.has_listeners(self.channel):
            await self.app.backend.bus.publish(self.channel, b"1")


def step_of(job_id: str) -> tuple[str, str] | None:
    """The workflow's id and the step's key, if this is the id of a step's job."""
    match = _STEP_ID.fullmatch(job_id)
    return (match[1], match[2]) if match else None


def pack_result(task: str, value: bytes) -> bytes:
    return task.encode() + b"\n" + value


def unpack_result(stored: bytes) -> tuple[str, bytes]:
    task, _, value = stored.partition(b"\n")
    return task.decode(), value


def sliced(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Cuts items, each given with its size in bytes, into slices."""
    items: list[T] = []
    total = 0
    for item, size in sized:
        if items and (len(items) == SLICE or total + size > SLICE_BYTES):
            yield items
            items, total = [], 0
        items.append(item)
        total += size
    if items:
        yield items
