"""The path of a job through the worker: from a claim, past each check, to a slot, and on to those who want
to know its outcome."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bullwork.limits.admission import Limits
from bullwork.model.message import Message
from bullwork.model.transitions import Outcome
from bullwork.support.bridge import on_io_loop
from bullwork.worker.crash_isolation import Suspects
from bullwork.worker.policy import handed_back
from bullwork.worker.run import Interruption, Run

if TYPE_CHECKING:
    from bullwork.worker.lifecycle import Session

log = logging.getLogger("bullwork.worker")

# A revoke can overtake the reply to the claim of its job.
_REMEMBER_REVOKES = 5.0


class Dispatcher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._pump = session.pump
        self._executor = session.executor
        backend = session.backend
        self._suspects = Suspects(session.settings, self._pump, backend, lambda run: self._throttle([run]))
        session.extensions.append(self._suspects)
        self._limits: Limits | None = None
        for task in session.app.tasks.values():
            if task.options.is_limited:
                backend.need_ledger(f"The limit on {task.name}")
        if backend.ledger is not None:
            self._limits = Limits(session, backend.ledger, self._start)
            self._executor.on_limited_exit = self._limits.release
            session.extensions.append(self._limits)
        self._recent_revokes: set[tuple[str, str]] = set()

    def delivered(self, messages: list[Message]) -> None:
        session, pump = self._session, self._pump
        reporter = session.reporter
        runs = [Run(message, reporter) for message in messages]
        pump.take(runs)
        session.announcer.emit_for("task_received", runs)
        if self._recent_revokes:
            self._apply_recent_revokes(messages)
        admit = _hand_back if session.is_stopping else session.policy.admit
        suspect_from, admitted = self._suspects.threshold, []
        for run in runs:
            if (outcome := admit(run)) is not None:
                pump.finish(run, outcome)
            elif run.message.redeliveries >= suspect_from:
                self._suspects.take(run)
            else:
                admitted.append(run)
        if self._suspects.bars_company(runs):
            for run in admitted:
                pump.finish(run, _hand_back(run))
        else:
            self._throttle(admitted)

    def _throttle(self, runs: list[Run]) -> None:
        unlimited = []
        for run in runs:
            options = run.definition.options
            if (options.rate_limit is None and options.max_concurrency is None) or self._limits is None:
                unlimited.append(run)
            else:
                self._limits.admit(run)
        self._start(unlimited)

    def _start(self, runs: list[Run]) -> None:
        room = 0 if self._session.is_stopping else self._executor.free_slots
        if len(runs) > room:
            self._pump.look_ahead = 0
            for run in runs[room:]:
                self._pump.finish(run, _hand_back(run))
            runs = runs[:room]
        if runs:
            self._session.announcer.emit_for("task_started", runs)
            self._executor.start(runs)

    def settled(self, stored: list[Run], refused: Sequence[Run]) -> None:
        if refused:
            self._session.journal.refused(refused)
            if self._limits is not None:
                self._limits.settled(refused)
        for extension in self._session.extensions:
            try:
                extension.settled(stored)
            except Exception:
                log.exception("%s failed on stored outcomes.", type(extension).__name__)
        for run in (*stored, *refused) if refused else stored:
            run.release()

    async def flush_reports(self) -> None:
        await on_io_loop(self._session.reporter.flush())

    def interrupt_from_afar(self, run: Run, why: Interruption) -> None:
        """From any thread. The flag is set at once, since a handler that blocks the loop may watch it."""
        if run.outcome is None:
            run.told, run.revoked = run.told or why, True
            self._session.soon(self._executor.interrupt, run, why)

    def revoke_from_afar(self, queue: str, id: str) -> None:
        if not self._revoke_held(queue, id):
            self._session.soon(self._remember_revoke, queue, id)

    def _revoke_held(self, queue: str, id: str) -> bool:
        runs = [run for run in self._pump.held.copy() if run.id == id and run.queue == queue]
        for run in runs:
            self.interrupt_from_afar(run, Interruption.REVOKE)
        return bool(runs)

    def _remember_revoke(self, queue: str, id: str) -> None:
        if not self._revoke_held(queue, id):
            self._recent_revokes.add((queue, id))
            self._session.loop.call_later(_REMEMBER_REVOKES, self._recent_revokes.discard, (queue, id))

    def _apply_recent_revokes(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if (message.queue, message.id) in self._recent_revokes:
                message.revoked = True


def _hand_back(run: Run) -> Outcome:
    return handed_back(run.message)
