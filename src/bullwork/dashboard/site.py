"""What all of one dashboard's requests share."""

from __future__ import annotations

import asyncio
import logging
import time

from bullwork import App, BullworkError, InvalidOption, JobInfo
from bullwork.admin import Admin
from bullwork.dashboard.masking import Masker
from bullwork.dashboard.replies import Refusal
from bullwork.errors import AmbiguousJob
from bullwork.support import checks

log = logging.getLogger("bullwork.dashboard")

_FIRST_DISCOVERY_WAIT = 0.05
_BETWEEN_DISCOVERIES = 10.0


class Site:
    def __init__(self, app: App, masker: Masker, *, read_only: bool) -> None:
        self.app = app
        self.admin = Admin(app)
        self.masker = masker
        self.read_only = read_only
        self.closing = False
        #: The queues that the latest discovery found. Discovery searches a part of the store at a time, to find the
        #: queues that only Node has used.
        self.discovered: list[str] = []
        self._discovery: asyncio.Task[None] | None = None
        self._next_discovery = 0.0
        self._has_tasks = False

    async def queue_names(self) -> list[str]:
        await self.keep_discovering()
        return list(filter(_is_usable, await self.admin.queue_names()))

    def unusable_names(self) -> list[str]:
        return [name for name in self.discovered if not _is_usable(name)]

    async def keep_discovering(self) -> None:
        # Requests start each discovery, because a mounted app gets no lifespan in which to run a loop.
        if time.monotonic() >= self._next_discovery and (self._discovery is None or self._discovery.done()):
            is_first, self._discovery = self._discovery is None, asyncio.create_task(self._discover())
            if is_first:
                await asyncio.wait([self._discovery], timeout=_FIRST_DISCOVERY_WAIT)

    async def find_job(self, id: str, queue: str | None) -> JobInfo:
        if not id.strip():
            raise InvalidOption("Give the job's id.")
        try:
            return await self.app.job(id, queue).ainfo()
        except AmbiguousJob as error:
            text = f"Several queues have a job {id.strip()!r}. Say which."
            raise Refusal(409, "ambiguous", text, queues=error.queues) from None

    async def existing_queue(self, queue: str) -> str:
        """Pausing a misspelt queue would report success, and leave the real one running."""
        name = self.app.queue(queue).name
        if (hint := await self.admin.queue_hint(name)) is not None:
            raise Refusal(404, "not_found", f"There is no queue {name!r}.{hint}")
        return name

    async def import_tasks(self) -> str | None:
        """Imports the app's `include`, or says why it cannot. That waits for a request, since those modules may
        import the one that mounts the dashboard."""
        if not self._has_tasks:
            try:
                await asyncio.to_thread(self.app.import_tasks)
            except Exception as error:  # Users' modules run here.
                log.warning("Could not import the app's tasks.", exc_info=True)
                return f"The dashboard's log has the {type(error).__name__}."
            self._has_tasks = True
        return None

    def close(self) -> None:
        self.closing = True
        if self._discovery is not None:
            self._discovery.cancel()

    async def _discover(self) -> None:
        try:
            self.discovered = await self.admin.queue_names(discover=True)
        except BullworkError as error:
            log.debug("Could not search for queues: %s", error)
        self._next_discovery = time.monotonic() + _BETWEEN_DISCOVERIES


def _is_usable(queue: str) -> bool:
    """Node allows names that we refuse, or would trim into another queue's."""
    try:
        return checks.queue_name(queue) == queue
    except InvalidOption:
        return False
