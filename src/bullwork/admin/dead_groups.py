"""Groups dead letters by their queue, their task, the type of their error and the place where it was raised."""

from __future__ import annotations

import hashlib
import re
from datetime import datetime

import msgspec

from bullwork.admin.message_ranges import MessageRange, MessageRanges
from bullwork.client.info import JobInfo, job_info
from bullwork.client.runtime import Runtime
from bullwork.model.message import ErrorInfo, Record
from bullwork.model.plain import as_datetime

_PYTHON_FRAME = re.compile(r'  File "(?P<path>[^"\n]{1,500})", line (?P<line>\d{1,9}), in (?P<name>\S{1,200})')
_NODE_FRAME = re.compile(r"\n    at (?:(?P<name>[^(\n]{1,200}) \()?(?P<path>[^()\n]{1,500}?):(?P<line>\d{1,9}):\d+")
_RANGES_SHOWN = 8


class DeadLetterGroup(msgspec.Struct, frozen=True, kw_only=True):
    """Dead letters that failed in one way, as they were when they were counted."""

    #: A digest of the next four fields, so a group has the same id in every listing.
    id: str
    queue: str
    task: str
    error_type: str
    #: As in "tasks.py:12 in charge". Empty if no traceback was stored.
    raised_at: str
    count: int
    #: The commonest forms of message. Their counts add up to less than `count` if there are many forms.
    messages: tuple[MessageRange, ...]
    #: How many of the jobs are steps of workflows.
    workflow_steps: int
    first_failed_at: datetime | None
    newest: JobInfo
    #: Maps each job's id to the time at which it failed, in seconds since the epoch. The oldest comes first.
    members: dict[str, float]

    def __repr__(self) -> str:
        return f"<DeadLetterGroup {self.id}: {self.count:,} of {self.task} with {self.error_type}>"


class Grouping:
    """Collects dead letters into groups. The error is passed separately, so that the caller can mask it first."""

    def __init__(self, app: Runtime) -> None:
        self._app = app
        self._tallies: dict[tuple[str, str, str, str], _Tally] = {}

    def add(self, record: Record, error: ErrorInfo) -> None:
        key = (record.message.queue, record.message.task, error.type, raised_at(error.traceback))
        if (tally := self._tallies.get(key)) is None:
            tally = self._tallies[key] = _Tally(record)
        tally.add(record, error.message)

    def groups(self) -> list[DeadLetterGroup]:
        """The largest first."""
        groups = [self._group(key, tally) for key, tally in self._tallies.items()]
        return sorted(groups, key=lambda group: (-group.count, group.id))

    def _group(self, key: tuple[str, str, str, str], tally: _Tally) -> DeadLetterGroup:
        members = sorted(tally.members)
        return DeadLetterGroup(
            id=hashlib.sha256(ascii(key).encode()).hexdigest()[:10],
            queue=key[0],
            task=key[1],
            error_type=key[2],
            raised_at=key[3],
            count=len(members),
            messages=tuple(tally.messages.commonest(_RANGES_SHOWN)),
            workflow_steps=tally.workflow_steps,
            first_failed_at=as_datetime(members[0][0]),
            newest=job_info(self._app, tally.newest),
            members={id: finished_at for finished_at, _, id in members},
        )


class _Tally:
    def __init__(self, newest: Record) -> None:
        self.newest = newest
        self.members: list[tuple[float, float, str]] = []
        self.messages = MessageRanges()
        self.workflow_steps = 0

    def add(self, record: Record, text: str) -> None:
        message, finished_at = record.message, record.finished_at or 0
        self.members.append((finished_at, message.enqueued_at, message.id))
        self.messages.add(text)
        if finished_at > (self.newest.finished_at or 0):
            self.newest = record
        if message.options.workflow:
            self.workflow_steps += 1


def raised_at(traceback: str) -> str:
    """The innermost frame. Only its file name counts, since folders differ between machines and releases."""
    frame = _PYTHON_FRAME.match(traceback, max(traceback.rfind('  File "'), 0)) or _NODE_FRAME.search(traceback)
    if frame is None:
        return ""
    path = frame["path"].replace("\\", "/").rpartition("/")[2]
    return f"{path}:{frame['line']}" + (f" in {frame['name']}" if frame["name"] else "")
