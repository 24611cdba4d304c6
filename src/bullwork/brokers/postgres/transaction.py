"""Enqueuing through a user's own connection, with one call of the function `store` in functions/enqueuing.sql."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from bullwork.brokers.contracts import Broker, Transaction, UserConnection, Write
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.enqueuing import Answer, document, read_answer
from bullwork.errors import InvalidOption
from bullwork.model.message import Message

_STORE = "SELECT bullwork.store(CAST($1 AS text))"
# This gives the same text as `bullwork.identity()`, but cannot fail on a database that lacks the schema.
_IDENTITY = "SELECT concat(current_database(), CAST($1 AS text), extract(epoch FROM pg_postmaster_start_time()))"
_MOST_CHECKED = 1000


class PostgresTransaction(Transaction):
    def __init__(
        self, connection: UserConnection, broker: Broker, client: Client, checked: dict[Hashable, str]
    ) -> None:
        """`checked` has the database's identity for each address that is known to lead to it. That saves two round
        trips.
        """
        self._connection = connection
        self._broker = broker
        self._client = client
        self._checked = checked
        if connection.database != "postgresql":
            raise self._elsewhere(f"a {connection.database} database")

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        return (await self._store(messages, ())).existing

    async def take_numbers(self, queue: str, count: int) -> int:
        # In the user's transaction, the counter's lock would hold up every other producer.
        return await self._broker.take_numbers(queue, count)

    async def write(self, writes: Sequence[Write], jobs: Sequence[Message] = ()) -> bool:
        return (await self._store(jobs, writes)).stored

    async def _store(self, messages: Sequence[Message], writes: Sequence[Write]) -> Answer:
        address = self._connection.address
        for known in (self._checked.get(address), None):
            given = document(self._client.namespace, messages, writes, known or await self._check())
            try:
                answer = read_answer(await self._connection.query(_STORE, given))
            except Exception:
                # The schema may have been dropped, and the next check makes it again.
                self._checked.pop(address, None)
                raise
            # With another identity, nothing was stored. Either the server has restarted or the address now leads to
            # another database, and the second round checks which.
            if answer.other_database is None:
                return answer
        raise self._elsewhere(f"the database {answer.other_database!r}")

    async def _check(self) -> str:
        """Returns the identity of the app's database, and raises if the user's connection leads elsewhere.

        Asking for it on bullwork's own connection also makes the schema, if there is none yet.
        """
        ours: str = await self._client.value("identity")
        found = await self._connection.query(_IDENTITY, "/")
        theirs = found.decode(errors="replace") if isinstance(found, bytes) else found
        if theirs != ours:
            name = theirs.rpartition("/")[0]
            where = " on another server, or on a replica" if name == ours.rpartition("/")[0] else ""
            raise self._elsewhere(f"the database {name!r}{where}")
        if len(self._checked) >= _MOST_CHECKED:
            self._checked.clear()
        self._checked[self._connection.address] = ours
        return ours

    def _elsewhere(self, theirs: str) -> InvalidOption:
        return InvalidOption(
            f"The connection is to {theirs}, but this app's jobs are in {self._client.label}, so no worker would see "
            "the job. Give App the URL of the database that holds your rows, or leave out connection=."
        )
