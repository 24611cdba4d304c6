"""Permits on PostgreSQL: one row for each limit that is in use, locked while the rule is applied to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from bullwork.brokers import permit_rule
from bullwork.brokers.contracts import Permits
from bullwork.brokers.contracts.permits import Answer, Change
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.connection import BEGIN, COMMIT, Connection
from bullwork.brokers.postgres.statements import call_of
from bullwork.support.bridge import is_blocking, on_io_loop

T = TypeVar("T")
#: Each limit's state, and the time after which it need not be kept, by the limit's name.
_Limits = dict[str, tuple[bytes | None, float]]


class PostgresPermits(Permits):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def change(self, changes: Sequence[Change], lease: float) -> list[Answer]:
        names = [self._client.prefix + msgspec.json.encode([each.group, each.key]).decode() for each in changes]

        def apply(limits: _Limits, now: float) -> list[Answer]:
            answers = []
            for name, change in zip(names, changes, strict=True):
                answer, state, expires_at = permit_rule.apply(limits[name][0], change, lease, now)
                limits[name] = (state, expires_at)
                answers.append(answer)
            return answers

        await self._client.delete_expired()
        return await self._with_locked(names, apply, may_shorten=True)

    async def renew_all(self, holder: str, lease: float) -> None:
        def renew(limits: _Limits, now: float) -> None:
            for name, (state, _) in limits.items():
                if state is not None:
                    limits[name] = (permit_rule.renew_all(state, holder, lease, now), now + lease)

        if names := await self._client.column("limits_mentioning", self._client.prefix, f"{holder}:".encode()):
            await self._with_locked(names, renew, may_shorten=False)

    async def _with_locked(self, names: Iterable[str], edit: Callable[[_Limits, float], T], *, may_shorten: bool) -> T:
        distinct = list(dict.fromkeys(names))

        async def transact(connection: Connection) -> T:
            _, [(now, states)] = await connection.execute([BEGIN, call_of("lock_limits", distinct)])
            limits: _Limits = {name: (state, 0.0) for name, state in zip(distinct, states, strict=True)}
            result = edit(limits, now)
            await connection.execute([call_of("save_limits", limits, may_shorten), COMMIT])
            return result

        # This must not run on the worker's loop, where a handler could stall it while the rows are locked.
        running = self._client.run(transact)
        return await (running if is_blocking() else on_io_loop(running))
