"""Chooses the part of a workflow's graph to draw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, islice

import msgspec

from bullwork.workflow import snapshots
from bullwork.workflow.nodes import Node
from bullwork.workflow.snapshots import StepInfo
from bullwork.workflow.status import Blocker
from bullwork.workflow.store import StoredWorkflow


class Gap(msgspec.Struct, frozen=True):
    """Stands for steps that were left out between some that are drawn."""

    #: The id of a step or join.
    source: str
    #: The ids of steps that wait for `source` by way of those left out.
    targets: list[str]
    omitted: int


class Graph(msgspec.Struct, frozen=True):
    """A workflow's steps, and which of them wait for which."""

    steps: list[StepInfo]
    #: The ids of the points at which a group's members meet. They are not jobs.
    joins: list[str]
    #: From a step or join to one that waits for it.
    edges: list[tuple[str, str]]
    #: Steps that were left out, from the middle of the workflow.
    omitted: int = 0
    gaps: list[Gap] = []


async def graph(stored: StoredWorkflow, found: list[Blocker], limit: int) -> Graph:
    """`found` holds the workflow's blockers, including those that a group allows."""
    steps = await stored.nodes([str(number) for number in await _steps_to_draw(stored, found, limit)])
    # Follow the edges to find the joins, which may lead to further joins.
    nodes, reached = dict(steps), steps
    while reached and len(nodes) < 3 * limit:
        keys = {key: None for node in reached.values() for key in _successors(node) if not key.isdigit()}
        reached = await stored.nodes([key for key in keys if key not in nodes][:limit])
        nodes.update(reached)
    name, omitted = stored.job_id, stored.header.steps - len(steps)
    return Graph(
        await snapshots.step_infos(stored, steps, found),
        [name(key) for key in nodes if key not in steps],
        [(name(key), name(to)) for key, node in nodes.items() for to in _successors(node) if to in nodes],
        omitted,
        _gaps(stored, steps, nodes) if omitted else [],
    )


async def _steps_to_draw(stored: StoredWorkflow, blockers: list[Blocker], limit: int) -> list[int]:
    """If not all fit, it prefers the failed steps, and then those at both ends, where the workflow's shape shows."""
    if (total := stored.header.steps) <= limit:
        return list(range(total))
    failed = [int(each.key) for each in sorted(blockers, key=lambda each: each.failure.is_allowed)]
    if stored.header.allows_failures:
        async for page in stored.ledger.pages(stored.failed, limit):
            failed += sorted(int(key) for key, _ in page)
            if len(failed) >= limit:
                break
    wanted = dict.fromkeys(chain(failed[: (limit + 1) // 2], range(total - limit // 4, total), range(limit)))
    return sorted(islice(wanted, limit))


def _gaps(stored: StoredWorkflow, steps: Mapping[str, Node], nodes: Mapping[str, Node]) -> list[Gap]:
    """Links each drawn step whose predecessor was left out to the nearest drawn node that it waits for."""
    led_to = {key for node in nodes.values() for key in _successors(node)}
    targets: dict[str, list[str]] = defaultdict(list)
    omitted: dict[str, int] = defaultdict(int)
    earlier: list[str] = []
    for key in steps:
        awaited = (each for each in reversed(earlier) if any(a <= int(key) < b for a, b in steps[each].blocks))
        if key not in led_to and (source := next(awaited, None)):
            while (into := nodes[source].into) and into[0] in nodes:
                source = into[0]
            targets[source].append(stored.job_id(key))
            omitted[source] += int(key) - int(earlier[-1]) - 1
        earlier.append(key)
    return [Gap(stored.job_id(source), ids, omitted[source]) for source, ids in targets.items()]


def _successors(node: Node) -> list[str]:
    return [node.into[0]] if node.into else node.next or []
