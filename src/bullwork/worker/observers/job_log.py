"""Logs and counts the outcomes of jobs, and labels each log record with the job that made it."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from bullwork.model.context import Current, running_job, storable
from bullwork.model.message import Reason, State
from bullwork.model.transitions import Finish, Outcome, delay_of
from bullwork.worker.contracts import Observer
from bullwork.worker.run import Run

log = logging.getLogger("bullwork.worker")

# A log line costs more than a quick job does, so past this rate successes are counted instead.
_SUCCESS_LINES_A_SECOND = 20
# Looking up a member of an enum costs as much as a call.
_SUCCESS, _FAILURE, _RETRY = State.SUCCESS, State.FAILURE, State.RETRY
_NO_JOB: dict[str, object] = dict.fromkeys(("job_id", "job_task", "job_queue"))


class JobLog(Observer):
    def __init__(self) -> None:
        #: Stored outcomes, by state.
        self.counters: Counter[str] = Counter(dict.fromkeys(("success", "failure", "retry", "revoked"), 0))
        self._lines_left = _SUCCESS_LINES_A_SECOND
        self._unlogged = 0

    def settled(self, runs: Sequence[Run]) -> None:
        successes = [run for run in runs if run.outcome.state is _SUCCESS]  # type: ignore[union-attr]
        self.counters["success"] += len(successes)
        if len(successes) < len(runs):
            self._log_others(runs)
        if successes and log.isEnabledFor(logging.INFO):
            self._log_successes(successes)

    def refused(self, runs: Sequence[Run]) -> None:
        self.counters["lost"] += len(runs)
        for run in runs:
            text = "%s %s is no longer this worker's, so its outcome was refused: its lease ran out."
            log.warning(text, run.task, run.id, extra=_fields(run))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self.close()

    async def close(self) -> None:
        self._lines_left = _SUCCESS_LINES_A_SECOND
        if self._unlogged:
            log.info("%d more jobs succeeded", self._unlogged)
            self._unlogged = 0

    def _log_others(self, runs: Sequence[Run]) -> None:
        """Does what `log.log` does, but looks for the caller only once, since thousands of jobs can fail a second."""
        path, line, function, _ = log.findCaller()
        for run in runs:
            if (outcome := run.outcome) is None or outcome.state is _SUCCESS:
                continue
            self.counters[str(outcome.state)] += 1
            level, text = _level_and_text(outcome)
            if not log.isEnabledFor(level):
                continue
            message = run.message
            # The id of an undecodable job may not be valid text.
            id = storable(message.id, 1000)
            record = log.makeRecord(log.name, level, path, line, "%s %s %s", (message.task, id, text), None, function)
            record.job_id, record.job_task, record.job_queue = id, message.task, message.queue
            if outcome.state is _FAILURE and outcome.reason is not None:
                record.job_reason = str(outcome.reason)
            log.handle(record)

    def _log_successes(self, runs: Sequence[Run]) -> None:
        shown = runs if log.isEnabledFor(logging.DEBUG) else runs[: max(self._lines_left, 0)]
        self._lines_left -= len(shown)
        self._unlogged += len(runs) - len(shown)
        for run in shown:
            runtime = run.finished_at - run.started_at
            log.info("%s %s succeeded in %.3f s", run.task, run.id, runtime, extra=_fields(run))


def _level_and_text(outcome: Outcome) -> tuple[int, str]:
    error = outcome.error
    if outcome.state is _FAILURE and isinstance(outcome, Finish) and error is not None:
        kept = f", and is in {outcome.dead_letter}" if outcome.dead_letter else ""
        return logging.ERROR, f"failed{kept}: {error}\n{error.traceback}".rstrip()
    if outcome.state is _RETRY:
        return logging.WARNING, f"gets retry {outcome.message.retries} in {delay_of(outcome):.1f} s: {error}"
    if outcome.state is State.REVOKED and error is not None:
        return logging.INFO, f"ended: {error.message}"
    if outcome.reason is Reason.UNKNOWN_TASK:
        why = error.message if error else "its task is unknown"
        return logging.WARNING, f"cannot run here, and is offered again in {delay_of(outcome):g} s: {why}"
    return logging.DEBUG, f"was put back as {outcome.state}"


def _fields(run: Current) -> dict[str, object]:
    return {"job_id": run.id, "job_task": run.task, "job_queue": run.queue}


def label_log_records() -> None:
    """Puts `job_id`, `job_task` and `job_queue` on every log record; they are None outside a handler."""
    if not isinstance(factory := logging.getLogRecordFactory(), _LabellingFactory):
        logging.setLogRecordFactory(_LabellingFactory(factory))


class _LabellingFactory:
    def __init__(self, make_record: Callable[..., logging.LogRecord]) -> None:
        self._make_record = make_record

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record, job = self._make_record(*args, **kwargs), running_job.get()
        fields = _RecordFields(_fields(job) if job else _NO_JOB)
        fields.update(record.__dict__)
        record.__dict__ = fields
        return record


class _RecordFields(dict[str, Any]):
    """Hides our fields from `in`. Otherwise logging would refuse a caller's own `extra={"job_id": ...}`."""

    def __contains__(self, name: object) -> bool:
        return name not in _NO_JOB and super().__contains__(name)
