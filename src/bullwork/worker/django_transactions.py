"""The `atomic()` blocks that are open on Django's connections, and what counts as their commit in a `TestCase`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from django.db import connections


def in_transaction() -> list[Any]:
    """This thread's connections that are inside `atomic()`."""
    return [each for each in connections.all(initialized_only=True) if each.in_atomic_block]


def blocks_of_test(connection: Any) -> int:
    """How many of the open blocks a `TestCase` opened. They are the outermost, and never commit.

    Django has no public way to ask. Outside tests the answer is 0, whatever becomes of the name.
    """
    return sum(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)


def will_commit(connection: Any) -> bool:
    """True in a transaction that the project's own code ends: a block of its own, or with autocommit off."""
    if connection.in_atomic_block:
        return len(connection.atomic_blocks) > blocks_of_test(connection)
    return connection.connection is not None and not connection.autocommit


def at_commit(connection: Any, action: Callable[[], object]) -> bool:
    """Calls `action` at the commit, or returns False if no block is open. In a `TestCase`, the commit is the end of
    the outermost block that the test case did not open itself."""
    if of_test := blocks_of_test(connection):
        return after_inner_blocks(connection, of_test, action)
    if connection.in_atomic_block:
        connection.on_commit(action)
    return bool(connection.in_atomic_block)


def after_inner_blocks(connection: Any, outer: int, action: Callable[[], object]) -> bool:
    """Acts once the blocks inside the first `outer` have ended without a rollback. False if there are none."""
    blocks = connection.atomic_blocks
    # A block without a savepoint ends with no statement, and cannot roll back by itself.
    depth = next((depth for depth in range(outer, len(blocks)) if blocks[depth].savepoint), None)
    if depth is None:
        return False
    watch = next((each for each in connection.execute_wrappers if isinstance(each, _SavepointWatch)), None)
    if watch is None:
        # It goes at the front, because an `execute_wrapper()` block removes the last wrapper when it ends.
        connection.execute_wrappers.insert(0, watch := _SavepointWatch())
    watch.waiting.append(_Waiting(action, depth))
    return True


@dataclass
class _Waiting:
    action: Callable[[], object]
    #: It is due when only this many blocks are left.
    depth: int
    #: The savepoints made since it began to wait. A rollback to any other one drops the action.
    later_savepoints: set[str] = field(default_factory=set)


class _SavepointWatch:
    """Watches the SQL for savepoints. `on_commit` would not do, since a test may count its callbacks or skip them."""

    def __init__(self) -> None:
        self.waiting: list[_Waiting] = []

    def __call__(self, execute: Callable[..., object], sql: object, params: object, many: bool, context: Any) -> object:
        result = execute(sql, params, many, context)
        verb, _, savepoint = sql.partition("SAVEPOINT ") if isinstance(sql, str) else (None, "", "")
        if verb == "":
            for each in self.waiting:
                each.later_savepoints.add(savepoint)
        elif verb == "ROLLBACK TO ":
            self.waiting = [each for each in self.waiting if savepoint in each.later_savepoints]
        elif verb == "RELEASE ":
            left = len(context["connection"].atomic_blocks)
            due = [each for each in self.waiting if left <= each.depth]
            self.waiting = [each for each in self.waiting if left > each.depth]
            for each in due:
                each.action()
        return result
