"""What follows a node's success, as data. `effects` commits it with the step's ending, and `progress` afterwards."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import Write
from bullwork.workflow import store
from bullwork.workflow.nodes import Node
from bullwork.workflow.store import StoredWorkflow


class Sequel(msgspec.Struct, gc=False):
    #: A step's result, then its arrival at a join. A join holds its members' keys, so one that comes twice counts once.
    writes: list[Write]
    #: The group of that join, and the size at which it is complete. The join's own sequel then follows.
    join: tuple[str, int] | None
    #: The nodes that start with this result.
    starts: Sequence[str]
    ends_workflow: bool


def sequel_of(stored: StoredWorkflow, key: str, node: Node, result: tuple[str, bytes] | None = None) -> Sequel:
    """`result` is a step's task name and value."""
    writes = [Write(stored.done, {key: store.pack_result(*result)}, keep_existing=True)] if result else []
    join = None
    if node.into:
        join = stored.join(node.into[0]), node.into[1]
        writes.append(Write(join[0], {key: b"1"}))
    return Sequel(writes, join, node.next or (), key == stored.header.result)
