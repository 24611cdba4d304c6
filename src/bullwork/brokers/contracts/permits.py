"""Counting the jobs that run, and that have started, against a limit which all workers and queues share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import msgspec

#: A rate's period is divided into this many steps, and starts are counted by step. Every start of a step counts as made
#: at the time of the latest one. That can only make a rate stricter, and by one step at most.
RATE_STEPS = 100


class Rule(msgspec.Struct, frozen=True):
    """Zero means no limit of that kind."""

    concurrency: int = 0
    starts: int = 0
    period: float = 0.0


class Request(msgspec.Struct, array_like=True, gc=False):
    """One delivery asks to start. A permit belongs to the job, so its next delivery takes it over at once.

    Asking again with the same token renews the permit, and counts no second start.
    """

    #: Names the job among all queues.
    job: str
    token: str
    #: Names the line that the job waits in if it is refused. That line is then *waiting*.
    line: str
    #: While a job's line is waiting, the job is refused unless it has a turn, or a permit to take over.
    has_turn: bool = False
    #: The job was the last in its line, which stops waiting if this is granted. After any other turn it still waits.
    is_last: bool = False
    #: The handler is already running, so the permit is granted whatever the count is, and counts no start.
    #: A permit that another delivery has taken over stays with that delivery.
    is_running: bool = False


class Return(msgspec.Struct, array_like=True, gc=False):
    """Gives a permit back, if the token still has it."""

    job: str
    token: str
    #: The handler never ran, so the start is not counted either.
    is_unused: bool = False


class Change(msgspec.Struct, gc=False):
    """Changes one limit in one step. The returns are applied first, and then the requests in order."""

    #: With `key`, names the limit. A store may keep the limits of one group apart from those of others.
    group: str
    key: str
    rule: Rule
    returns: Sequence[Return] = ()
    requests: Sequence[Request] = ()


class Answer(msgspec.Struct, array_like=True, gc=False):
    granted: list[bool]
    #: How many more jobs could start now.
    room: int
    #: If there is no room, the seconds until there may be some even if no permit is returned. Otherwise 0.
    wait: float
    #: The lines that are waiting, longest first.
    waiting: list[str]


class Permits(ABC):
    """Each change is applied by the store itself, so callers never conflict. It works in a store that is full.

    A limit that nobody uses is deleted once its permits have lapsed and its starts are older than its period.
    It remembers waiting lines for about a lease after that.
    """

    @abstractmethod
    async def change(self, changes: Sequence[Change], lease: float) -> list[Answer]:
        """A permit that is granted lapses after `lease`, unless it is renewed."""

    @abstractmethod
    async def renew_all(self, holder: str, lease: float) -> None:
        """Renews, on a holder's behalf, each permit under a limit on concurrency whose token starts `<holder>:` and
        that has not lapsed. No permit lapses sooner for it."""
