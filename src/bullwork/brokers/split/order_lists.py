"""The unfinished jobs of each order key, as a list that is linked both ways, so that any job can leave in one step.

  oa:<id>, ob:<id>    the ids ahead of a job and behind it, if there are any
  of:<key>, ol:<key>  the key's first id and its last

The links are in the same group as their queue's entries, so that both change in one step. They are not inside the
entries, so a producer conflicts with a worker only if that worker is ending the key's last job. Each change compares
the links that it follows. It need not compare those that it only sets, because any other writer that changes one of
those also changes the link in the opposite direction.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from bullwork.brokers.split.transaction import Transaction

FIRST = "of:"


class Member(NamedTuple):
    key: str
    id: str


class OrderLists:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    async def load(self, members: Iterable[Member]) -> None:
        """Reads what the other methods need."""
        links = {link(key, id) for key, own in members for link in (_ahead_of, _behind) for id in (own, None)}
        await self._transaction.fetch(links)

    def is_first(self, member: Member) -> bool:
        return self._follow(_behind(member.key, None)) == member.id

    def add(self, member: Member, *, front: bool = False) -> bool:
        """Returns True if the job is then first. One that is still listed after losing its entry keeps its place."""
        key, id = member
        if self._follow(_ahead_of(key, id)) is not None:
            return False
        last = self._follow(_ahead_of(key, None))
        if last == id or self._follow(_behind(key, id)) is not None:
            return True
        ahead, behind = (None, self._follow(_behind(key, None))) if front else (last, None)
        self._link(key, ahead, id)
        self._link(key, id, behind)
        return ahead is None

    def remove(self, member: Member) -> Member | None:
        """Returns the job that this makes first."""
        key, id = member
        ahead, behind = self._follow(_ahead_of(key, id)), self._follow(_behind(key, id))
        if ahead is None and not self.is_first(member):
            return None
        self._link(key, ahead, behind)
        self._set(_ahead_of(key, id), None)
        self._set(_behind(key, id), None)
        return Member(key, behind) if ahead is None and behind is not None else None

    def _link(self, key: str, ahead: str | None, behind: str | None) -> None:
        self._set(_behind(key, ahead), behind)
        self._set(_ahead_of(key, behind), ahead)

    def _follow(self, link: str) -> str | None:
        stored = self._transaction.value(link)
        return None if stored is None else stored.decode(errors="replace")

    def _set(self, link: str, id: str | None) -> None:
        self._transaction.changes[link] = None if id is None else id.encode()


def _ahead_of(key: str, id: str | None) -> str:
    """None stands for the list's ends, here and in `_behind`."""
    return f"ol:{key}" if id is None else f"oa:{id}"


def _behind(key: str, id: str | None) -> str:
    return f"{FIRST}{key}" if id is None else f"ob:{id}"
