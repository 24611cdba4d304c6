"""The features that ride on a worker without being part of a job's path through it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bullwork.worker.background import Extension
from bullwork.worker.burst import Burst

if TYPE_CHECKING:
    from bullwork.worker.session import Session


def extensions_for(session: Session) -> list[Extension]:
    extensions: list[Extension] = []
    if session.settings.burst:
        extensions.append(Burst(session))
    return extensions + [make(session) for make in session.worker.extensions]
