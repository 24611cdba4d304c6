"""Where workflows are kept in the ledger. The number after `wf` is the format's version.

    <id>            the header, each node by its key, the pages `p<n>`, and the marks `intact`, `revoked` and `ended`;
                    `f<node>`, the failure that is a node's result; `h<node>`, the ending that a part's handlers got
    <id>:done       by step: its task's name and its result, or no name and how it ended if a group allows that
    <id>:failed     the steps in `done` that did not succeed, and in <id>:skipped those that never ran
    <id>:setbacks   by step: how it ended, if not well
    <id>:postponed  by step: an ending that could not be acted on yet
    <id>:j<n>       the members that have reached a join; its size is the count
    <digest>:name   the id of the workflow that has the name, if a user gave one
    wf1:open        the workflows that are running or can be resumed

An id is `wf1-<hex>`, and a step's job has the id `<id>.<number>`. In a ledger with partitions a new id is `wf2-<hex>`,
and its groups' names start with one of 16 tags. Workers that know only `wf1-` leave its steps on the follow-up list.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import Jobs, Ledger, Write
from bullwork.brokers.contracts.batches import next_count
from bullwork.brokers.slicing import slices_by_size
from bullwork.client.runtime import Runtime
from bullwork.model.message import REVOKED_ERROR, ErrorInfo, Message, Reason, Record, State
from bullwork.model.message import new_id as new_job_id
from bullwork.workflow.nodes import Node, Ranges

T = TypeVar("T")

PREFIX, PARTITIONED_PREFIX = PREFIXES = "wf1-", "wf2-"
OPEN = "wf1:open"
HEADER, REVOKED, ENDED = "header", "revoked", "ended"
#: This mark is there from the start until a step does not succeed. While it is there, the workflow cannot be stuck, so
#: it needs no review when a step ends.
INTACT = "intact"
FAILURE_OF, HANDLED, NAMED = "f", "h", "id"

#: How many items one call to the store carries, at most.
SLICE = 500

_STEP_ID = re.compile(r"(wf[12]-[0-9a-f]+)\.(0|[1-9][0-9]{0,6})")

encode = msgspec.msgpack.Encoder().encode


class Header(msgspec.Struct, gc=False, omit_defaults=True):
    steps: int
    joins: int
    #: The key of the node that gives the result.
    result: str
    unstored: str | None
    tasks: list[str]
    started_at: float
    #: The `result_ttl` of the process that started it.
    ttl: float
    #: The headers that it was started with, such as a trace. Every step carries them.
    headers: dict[str, str]
    #: The id that the user gave it.
    name: str | None = None
    #: Names the parent job or the schedule that waits for it. It is passed to `JobOwner.workflow_changed`.
    waiter: str | None = None
    #: How many of its chains and groups have `on_error`.
    handlers: int = 0
    allows_failures: bool = False


class End(msgspec.Struct):
    at: float
    succeeded: bool
    #: The `result_ttl` of the process that ended it.
    ttl: float = 0.0


class StepFailure(msgspec.Struct, omit_defaults=True):
    """How a step failed or was revoked. While the step's job exists, that job's state takes precedence."""

    task: str
    queue: str
    state: State
    error: ErrorInfo
    reason: Reason | None
    at: float
    blocks: Ranges
    dead_letter: str | None = None
    #: The step is in a group that allows failures, so it blocks nothing outside its member.
    is_allowed: bool = False
    #: The JSON of the `Failure` that its member then gives.
    result: bytes = b""
    #: It could not be given its input, and so never had a job.
    was_refused: bool = False

    @classmethod
    def of(cls, record: Record, node: Node, now: float) -> StepFailure:
        message, error, at = record.message, record.error or REVOKED_ERROR, record.finished_at or now
        return cls(message.task, message.queue, record.state, error, record.reason, at, node.blocks, record.dead_letter)


_decode_header = msgspec.msgpack.Decoder(Header).decode
_decode_node = msgspec.msgpack.Decoder(Node).decode
decode_failure = msgspec.msgpack.Decoder(StepFailure).decode


class StoredWorkflow:
    """One workflow's entries in the ledger. The attributes hold what the last `load` read."""

    header: Header
    now = 0.0
    revoked_at: float | None = None
    end: End | None = None
    is_intact = False

    def __init__(self, app: Runtime, id: str) -> None:
        self.app, self.id = app, id
        self.group = group = group_of(id)
        self.done, self.failures = group + ":done", group + ":setbacks"

    @property
    def ledger(self) -> Ledger:
        return self.app.backend.need_ledger("A workflow")

    @property
    def jobs(self) -> Jobs:
        return self.app.backend.need_jobs("A workflow")

    @property
    def is_open(self) -> bool:
        return self.end is None and self.revoked_at is None

    @property
    def postponed(self) -> str:
        return self.group + ":postponed"

    @property
    def failed(self) -> str:
        return self.group + ":failed"

    @property
    def skipped(self) -> str:
        return self.group + ":skipped"

    async def load(self) -> bool:
        """False if there is no such workflow."""
        return bool(await load(self.ledger, [self] if self.id.startswith(PREFIXES) else []))

    def expires_at(self, end: End) -> float:
        """Both the process that started it and the one that ended it have promised a time."""
        return end.at + max(self.header.ttl, end.ttl)

    def job_id(self, key: str) -> str:
        return f"{self.id}.{key}"

    def join(self, key: str) -> str:
        return f"{self.group}:{key}"

    def result_groups(self) -> list[str]:
        counts = (self.failed, self.skipped) if self.header.allows_failures else ()
        return [*[self.join(f"j{n}") for n in range(self.header.joins)], *counts, self.done]

    def name_writes(self, *, ttl: float | None) -> list[Write]:
        """The writes that give the workflow's name this expiry, or with None free the name. Empty if it has no name."""
        if self.header.name is None:
            return []
        changes = {NAMED: None} if ttl is None else {}
        return [Write(name_group(self.app, self.header.name), changes, {NAMED: self.id.encode()}, ttl=ttl)]

    def placeholder(self, key: str, node: Node) -> Message:
        """A message that represents a step which has no job."""
        call = node.call
        assert call is not None
        options = call.options_at(self.now, self.id, self.header.headers)
        options = replace(options, expires_at=call.options.expires_at)
        return Message(self.job_id(key), call.task, call.queue, node.data, self.header.started_at, options)

    async def nodes(self, keys: Iterable[str]) -> dict[str, Node]:
        return {each.key: each.node for each in await all_nodes([(self, key) for key in keys])}

    async def outcomes(self, keys: Sequence[str]) -> dict[str, bytes | StepFailure]:
        """The result of each step that has succeeded, and the failure of each whose group allows it to fail."""
        values = await read_all(self.ledger, [(self.done, key) for key in keys])
        return {key: unpack_outcome(value) for key, value in zip(keys, values, strict=True) if value}

    async def done_keys(self) -> set[str]:
        return {key async for page in self.ledger.pages(self.done, SLICE) for key, _ in page}

    async def count_done(self) -> int:
        return await self.ledger.size(self.done)


#: Identifies a node, by its workflow and its key.
Place = tuple[StoredWorkflow, str]


class PlacedNode(NamedTuple):
    stored: StoredWorkflow
    key: str
    node: Node


async def load(ledger: Ledger, workflows: Sequence[StoredWorkflow]) -> list[StoredWorkflow]:
    """Reads the header and the marks of each workflow, and returns the workflows that exist."""
    if not workflows:
        return []
    reading, found = await ledger.read([(each.group, (HEADER, REVOKED, ENDED, INTACT)) for each in workflows]), []
    for stored, (header, revoked, end, intact) in zip(workflows, reading.values, strict=True):
        stored.now = reading.now
        if header is not None:
            stored.header = _decode_header(header)
            stored.revoked_at = float(revoked) if revoked else None
            stored.end = msgspec.msgpack.decode(end, type=End) if end else None
            stored.is_intact = bool(intact and not revoked)
            found.append(stored)
    return found


async def read(ledger: Ledger, entries: Sequence[tuple[str, str]]) -> AsyncIterator[list[bytes | None]]:
    """Yields the value of each (group, key), in slices. The sizes of one slice's values decide how long the next is."""
    at, size = 0, 8
    while some := entries[at : at + size]:
        requests = [(group, [key for _, key in alike]) for group, alike in groupby(some, itemgetter(0))]
        values = [value for found in (await ledger.read(requests)).values for value in found]
        yield values
        at, size = at + size, min(next_count(size, max(len(value or b"") for value in values)), SLICE)


async def read_all(ledger: Ledger, entries: Sequence[tuple[str, str]]) -> list[bytes | None]:
    return [value async for some in read(ledger, entries) for value in some]


async def read_nodes(places: Sequence[Place]) -> AsyncIterator[list[PlacedNode]]:
    """Yields the nodes in slices, and leaves out those of a workflow that has been deleted."""
    if places:
        left = iter(places)
        async for values in read(places[0][0].ledger, [(stored.group, key) for stored, key in places]):
            yield [PlacedNode(*place, _decode_node(value)) for value, place in zip(values, left) if value]  # noqa: B905


async def all_nodes(places: Sequence[Place]) -> list[PlacedNode]:
    return [each async for some in read_nodes(places) for each in some]


async def find_step(app: Runtime, job_id: str) -> PlacedNode | None:
    if (step := step_of(job_id)) is None or not await (stored := StoredWorkflow(app, step[0])).load():
        return None
    return next(iter(await all_nodes([(stored, step[1])])), None)


def new_id(app: Runtime, digits: str | None = None) -> str:
    """A workflow id that is made of these hex digits, or else of new ones."""
    prefix = PARTITIONED_PREFIX if app.backend.need_ledger("A workflow").is_partitioned else PREFIX
    return prefix + (digits or new_job_id())


def group_of(id: str) -> str:
    """The workflow's main group in the ledger.

    Batches are sorted by it, since a partitioned ledger makes one call for each run of groups that share a tag.
    """
    return f"{{wf{id[-1]}}}{id}" if id.startswith(PARTITIONED_PREFIX) else id


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def name_group(app: Runtime, name: str) -> str:
    return group_of(new_id(app, digest_of(name))) + ":name"


def channel_of(id: str) -> str:
    return "workflow." + id


async def wake_waiters(app: Runtime, ids: Iterable[str]) -> None:
    if channels := list(map(channel_of, ids)):
        await app.backend.bus.notify(channels)


async def tell_waiters(workflows: Collection[StoredWorkflow]) -> None:
    """Wakes the callers that wait for these workflows, and tells the parent jobs and schedules that started them."""
    if workflows:
        app = next(iter(workflows)).app
        await wake_waiters(app, [stored.id for stored in workflows])
        for stored in workflows:
            if stored.header.waiter is not None:
                await app.job_owner.workflow_changed(stored.header.waiter, stored.id)


def step_of(job_id: str) -> tuple[str, str] | None:
    """The workflow's id and the step's key, if this is the id of a step's job."""
    match = _STEP_ID.fullmatch(job_id)
    return (match[1], match[2]) if match else None


def pack_result(task: str, value: bytes) -> bytes:
    return task.encode() + b"\n" + value


def unpack_result(stored: bytes) -> tuple[str, bytes]:
    task, _, value = stored.partition(b"\n")
    return task.decode(), value


def pack_failure(failure: StepFailure) -> bytes:
    return pack_result("", encode(failure))


def unpack_outcome(stored: bytes) -> bytes | StepFailure:
    task, value = unpack_result(stored)
    return value if task else decode_failure(value)


def sliced(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Cuts items, each given with its size in bytes, into slices."""
    return ([item for item, _ in some] for some in slices_by_size(sized, itemgetter(1), SLICE))
