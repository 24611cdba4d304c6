"""A worker's part: it revokes the children of the durable jobs that it ends as revoked."""

from __future__ import annotations

from collections.abc import Sequence

from bullwork.client.runtime import Runtime
from bullwork.model.message import Message, State
from bullwork.support.batcher import Batcher
from bullwork.worker.background import RetryLoop
from bullwork.worker.contracts import Service
from bullwork.worker.run import Run

_REVOKED = State.REVOKED


class RevokeChildren(Service):
    """Whoever revokes a job also revokes its children, but a running job may start one more after that."""

    def __init__(self, app: Runtime) -> None:
        self._app = app
        self._parents = Batcher[Message](self._revoke)

    def settled(self, runs: Sequence[Run]) -> None:
        if revoked := [run.message for run in runs if run.outcome.state is _REVOKED]:  # type: ignore[union-attr]
            self._parents.add(*revoked)

    def is_busy(self) -> bool:
        return self._parents.is_busy()

    async def run(self) -> None:
        await RetryLoop("revoke the children of revoked jobs").repeat(self._parents.handle_next)

    async def _revoke(self, parents: list[Message]) -> None:
        try:
            await self._app.job_owner.were_revoked(parents)
        except BaseException:
            self._parents.put_back(parents)
            raise
