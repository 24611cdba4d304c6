"""The features that ride on a worker without being part of a job's path through it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bullwork.schedule.service import Scheduler
from bullwork.stats.recorder import Stats
from bullwork.worker.background import Extension
from bullwork.worker.burst import Burst
from bullwork.workflow.service import FollowUps

if TYPE_CHECKING:
    from bullwork.worker.lifecycle import Session


def extensions_for(session: Session) -> list[Extension]:
    extensions: list[Extension] = [Stats(session)]
    has_store = session.backend.ledger is not None
    if has_store:
        extensions.append(FollowUps(session))
    if session.settings.burst:
        extensions.append(Burst(session))
    elif has_store or session.app.declared_schedules:
        extensions.append(Scheduler(session))
    return extensions + [make(session) for make in session.worker.extensions]
