"""Work that falls due, kept in the ledger so that finding it costs the same however much is not due.

    wf2:due         the times that have timers, in milliseconds, each with the time until which a worker has claimed it
    wf2:due:<time>  the names of the timers that fire then

Times are rounded up, and distant ones more coarsely, so that there are few of them. A timer may fire twice.
"""

from __future__ import annotations

import enum
import math
import os
import time
from collections.abc import Awaitable, Callable, Collection, Sequence

from bullwork.brokers.contracts import EVEN_IF_FULL, Write
from bullwork.client.runtime import Runtime
from bullwork.errors import BrokerUnavailable
from bullwork.support.stored import readable

TIMES = "wf2:due"
#: Work that has been left for this long is taken to have lost its process.
OVERDUE = 3.0
_RETRY_AFTER_BUG = 60.0
_PAGE = 100


class Work(enum.StrEnum):
    """The kinds of timer. A timer's name is its kind and then its subject, which is a workflow, a queue or a job."""

    START = "start"
    REVIEW = "review"
    POSTPONED = "postponed"
    FOLLOW_UPS = "follow-ups"
    ON_ERROR = "on-error"
    REVOKED_STEP = "revoked-step"
    REVOKED_JOB = "revoked-job"

    def of(self, subject: str) -> str:
        return f"{self} {subject}"


def follow_ups_of(queue: str, mark: str = "-") -> str:
    """A process that means to cancel the timer gives it a unique `mark`, so that it cancels no other process's."""
    return Work.FOLLOW_UPS.of(f"{mark} {queue}")


def after(now: float, delay: float) -> int:
    """The time for a timer with this delay. It is rounded up by at most a third of the delay."""
    return next_multiple(now + delay, 2 ** math.floor(math.log2(max(delay, 0.03) / 3)))


def next_multiple(now: float, period: float) -> int:
    """Timers of one name that are set for this time within one period are one timer."""
    return math.ceil((now // period + 1) * period * 1000)


def setting(names: Collection[str], at: int) -> list[Write]:
    """The writes that set these timers. They store fresh values, so that a worker which is firing that time just now
    fails its compare-and-set, and cannot delete a timer that it has not seen."""
    return [Write(f"{TIMES}:{at}", dict.fromkeys(names, os.urandom(4))), Write(TIMES, {str(at): b"0"})]


def setting_apart(name: str, now: float) -> list[Write]:
    """The writes for a timer that is due at once. Its time is unique, so a user's transaction locks no shared entry."""
    at = f"{int(now * 1000)}.{int.from_bytes(os.urandom(8))}"
    return [Write(f"{TIMES}:{at}", {name: b"1"}), Write(TIMES, {at: b"0"}, keep_existing=True)]


def long_delays() -> list[float]:
    """Delays for work that may still be going on when its first timer fires, as in a process that was frozen."""
    return [OVERDUE * 10**power for power in range(4)]


async def set_timers(app: Runtime, names: Collection[str], delays: Sequence[float]) -> None:
    await Watchdog(app, delays, even_if_full=True).renew(names)


class Watchdog:
    """Timers that fire only if this process neither renews nor cancels them."""

    def __init__(self, app: Runtime, delays: Sequence[float], *, even_if_full: bool = False) -> None:
        """`even_if_full` is for work that drains a full store, and never for work that fills it."""
        self._first = [EVEN_IF_FULL] if even_if_full else []
        self._backend = app.backend
        self._delays = delays
        self._cancelling: list[Write] = []
        self.names: Collection[str] = ()
        self._renewed_at = -math.inf

    @property
    def age(self) -> float:
        return time.monotonic() - self._renewed_at

    async def renew(self, names: Collection[str], together_with: Sequence[Write] = ()) -> list[int | None]:
        """Replaces the timers with those named, so that no names cancels them all.

        The writes `together_with` follow in the same call, and it returns the ledger's answers to them.
        """
        began, now = time.monotonic(), await self._backend.broker.clock.now()
        times = [after(now, delay) for delay in self._delays if names]
        writes = [*self._first, *self._cancelling, *(write for at in times for write in setting(names, at))]
        # From here on, a name that is being cancelled must not be relied on.
        self.names = [name for name in self.names if name in names]
        sizes = await self._backend.need_ledger("A workflow").write([*writes, *together_with])
        self._cancelling = [Write(f"{TIMES}:{at}", dict.fromkeys(names)) for at in times]
        self.names, self._renewed_at = names, began
        return sizes[len(writes) :]

    async def keep(self) -> None:
        if self.names and self.age > OVERDUE / 3:
            await self.renew(self.names)


async def fire(app: Runtime, handle: Callable[[str], Awaitable[None]], ahead: float = 0.0) -> float:
    """Handles each timer that is due within `ahead` seconds. Returns the seconds until the next may be."""
    ledger, clock = app.backend.need_ledger("A workflow"), app.backend.broker.clock
    errors: list[Exception] = []
    soonest = math.inf
    for key, taken in (await ledger.items(TIMES)).items():
        now = await clock.now()
        due = max((readable(float, key) or 0) / 1000, readable(float, taken) or 0)
        if due > now + ahead:
            soonest = min(soonest, due)
            continue
        mine = repr(now + OVERDUE).encode()
        if (await ledger.write([EVEN_IF_FULL, Write(TIMES, {key: mine}, {key: taken})]))[1] is not None:
            errors += await _handle_all(app, f"{TIMES}:{key}", handle)
            await ledger.write([Write(TIMES, {key: None}, {key: mine})])
    if errors:
        raise errors[0]
    return soonest - clock.estimate()


async def _handle_all(app: Runtime, group: str, handle: Callable[[str], Awaitable[None]]) -> list[Exception]:
    """A timer whose work fails is set again, so that it holds up no other."""
    ledger, errors = app.backend.need_ledger("A workflow"), []
    async for page in ledger.pages(group, _PAGE):
        for name, value in page:
            try:
                await handle(name)
            except Exception as error:
                error.add_note(f"For the timer {name!r}.")
                errors.append(error)
                await set_timers(app, [name], [OVERDUE if isinstance(error, BrokerUnavailable) else _RETRY_AFTER_BUG])
            await ledger.write([Write(group, {name: None}, {name: value})])
    return errors
