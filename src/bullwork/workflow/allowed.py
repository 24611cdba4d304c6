"""Failures in a group that allows them.

A failed step is `done`, and so are the later steps of its member, which are skipped. The failure takes the place of
the member's result, and the member arrives at its join. If that is the join of an ordinary group inside the one that
allows failures, it waits for its other members, and then fails in the same way.

A step's first ending stands, so a replay of its dead letter runs that job alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from operator import itemgetter

from msgspec.structs import replace

from bullwork.brokers.contracts import Ledger, Write
from bullwork.model.failure import encode_failure
from bullwork.model.message import ErrorInfo, Reason, Record, State
from bullwork.workflow import store
from bullwork.workflow.nodes import Allowance
from bullwork.workflow.store import Place, PlacedNode, StepFailure, StoredWorkflow

#: A group, a key and a value.
_Entry = tuple[str, str, bytes]


async def split_by_outcome(
    ledger: Ledger,
    finished: Sequence[PlacedNode],
    failed: Sequence[tuple[PlacedNode, Record]],
    results: Mapping[Place, tuple[str, bytes]],
) -> tuple[list[PlacedNode], list[tuple[StoredWorkflow, Allowance]]]:
    """Returns the nodes that give a result, and the failed members, which the caller must add to their joins."""
    succeeded = [each for each in finished if not each.node.allowance]
    if not (inside := [*(each for each in finished if each.node.allowance), *(step for step, _ in failed)]):
        return succeeded, []
    endings = [
        (stored.done, key, store.pack_result(*results[stored, key]))
        for stored, key, node in finished
        if node.allowance and node.call
    ]
    await _add(ledger, chain(endings, ((step.stored.done, step.key, _packed(step, record)) for step, record in failed)))
    # Read back what is stored. If another process wrote an ending first, that one counts and is completed here.
    entries = [
        (stored.done, key) if node.call else (stored.group, store.FAILURE_OF + key) for stored, key, node in inside
    ]
    failed_members, marks = [], list[Iterable[_Entry]]()
    for each, value in zip(inside, await store.read_all(ledger, entries), strict=True):
        stored, _, node = each
        assert node.allowance is not None
        if node.call and value and not isinstance(failure := store.unpack_outcome(value), bytes):
            marks += (
                _failure_marks(each, failure, node.allowance),
                _result_marks(stored, node.allowance, failure.result),
            )
        elif value and not node.call:
            marks.append(_result_marks(stored, node.allowance, value))
        else:
            if not node.call or (stored, each.key) in results:
                succeeded.append(each)
            continue
        failed_members.append((stored, node.allowance))
    await _add(ledger, chain.from_iterable(marks))
    return succeeded, failed_members


def _packed(step: PlacedNode, record: Record) -> bytes:
    failure = StepFailure.of(record, step.node, step.stored.now)
    was_refused = record.state is State.FAILURE and not record.message.token
    return store.pack_failure(replace(failure, is_allowed=True, result=encode_failure(record), was_refused=was_refused))


def _failure_marks(step: PlacedNode, failure: StepFailure, allowance: Allowance) -> Iterator[_Entry]:
    stored, key, node = step
    yield stored.failed, key, b"1"
    why = ErrorInfo("JobRevoked", f"it was skipped because {failure.task} (job {stored.job_id(key)}) did not succeed")
    skipped = store.pack_failure(StepFailure("", "", State.REVOKED, why, Reason.SKIPPED, failure.at, ()))
    for group, value in ((stored.done, skipped), (stored.skipped, b"1")):
        for start, end in node.blocks[allowance.outer_blocks :]:
            yield from ((group, str(number), value) for number in range(start, end))


def _result_marks(stored: StoredWorkflow, allowance: Allowance, failure: bytes) -> list[_Entry]:
    node = allowance.member if allowance.is_allowed_there else allowance.join
    return [(stored.group, store.FAILURE_OF + node, failure)]


async def _add(ledger: Ledger, entries: Iterable[_Entry]) -> None:
    for some in store.sliced((entry, len(entry[2])) for entry in entries):
        by_group = groupby(sorted(some, key=itemgetter(0)), itemgetter(0))
        await ledger.write(
            [Write(group, {key: value for _, key, value in alike}, keep_existing=True) for group, alike in by_group]
        )
