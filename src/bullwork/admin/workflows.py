"""All that is shown of one workflow, with its failures read once."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from bullwork.client.info import JobInfo, job_info
from bullwork.client.runtime import Runtime
from bullwork.model.message import State
from bullwork.workflow import Graph, StepInfo, WorkflowInfo, drawing, handle, snapshots, status
from bullwork.workflow.store import StoredWorkflow


class Members(NamedTuple):
    """Stands for a group's result: its first members, and how many more there are."""

    first: list[Source]
    omitted: int


Source: TypeAlias = JobInfo | Members


class Overview(NamedTuple):
    info: WorkflowInfo
    graph: Graph
    failed: list[StepInfo]
    #: The jobs that its result comes from. None unless it has succeeded, and its result is stored.
    result: Source | None


async def overview(app: Runtime, id: str, *, most_steps: int, most_results: int) -> Overview:
    stored = await handle.load(app, id)
    found = await status.all_blockers(stored, allowed_too=True)
    blocking = [each for each in found if not each.failure.is_allowed]
    info = await snapshots.workflow_info(stored, blocking)
    has_result = info.state is State.SUCCESS and not stored.header.unstored
    sources = await _ResultReader(stored, found, most_results).sources([stored.header.result] if has_result else [])
    graph = await drawing.graph(stored, found, most_steps)
    return Overview(info, graph, snapshots.failed_steps(stored, blocking), next(iter(sources), None))


class _ResultReader:
    """Reads about `limit` jobs at most, however large the groups are."""

    def __init__(self, stored: StoredWorkflow, blockers: list[status.Blocker], limit: int) -> None:
        self._stored = stored
        self._blockers = blockers
        self._left = limit

    async def sources(self, keys: list[str]) -> list[Source]:
        nodes = await self._stored.nodes(keys[: max(self._left, 0)])
        records = await status.step_records(self._stored, nodes, self._blockers)
        found: list[Source] = []
        for key, node in nodes.items():
            if self._left <= 0:
                break
            self._left -= 1
            if key in records:
                found.append(job_info(self._stored.app, records[key][0]))
            else:
                first = await self.sources(members := node.members or [])
                found.append(Members(first, len(members) - len(first)))
        return found
