"""A workflow's result, as the jobs that it comes from."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from bullwork.client.info import JobInfo, job_info
from bullwork.client.runtime import Runtime
from bullwork.workflow import handle, status
from bullwork.workflow.store import StoredWorkflow


class Members(NamedTuple):
    """A group's result."""

    first: list[Source]
    omitted: int


Source: TypeAlias = JobInfo | Members


async def result_source(app: Runtime, id: str, limit: int) -> Source | None:
    """With about `limit` jobs at most, however large the groups are. None if the result is not stored."""
    stored = await handle.load(app, id)
    if stored.header.unstored:
        return None
    return next(iter(await _Reader(stored, limit).sources([stored.header.result])), None)


class _Reader:
    def __init__(self, stored: StoredWorkflow, limit: int) -> None:
        self._stored = stored
        self._left = limit

    async def sources(self, keys: list[str]) -> list[Source]:
        nodes = await self._stored.nodes(keys[: max(self._left, 0)])
        records = await status.step_records(self._stored, nodes)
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
