"""The ids that users give to workflows.

Such a name points to a generated id, for as long as that workflow is stored. It cannot be the id itself: jobs can
outlast their workflow, and their ids would then keep the next workflow of that name from enqueuing its steps.
"""

from __future__ import annotations

from bullwork.brokers.contracts import Write
from bullwork.client.runtime import Runtime
from bullwork.workflow import store


def new_id(app: Runtime, name: str) -> str:
    """A new workflow id. Its last digit puts the workflow in the same partition as its name."""
    return store.new_id(app)[:-1] + store.digest_of(name)[-1]


def claim_write(app: Runtime, name: str, id: str, ttl: float | None = None) -> Write:
    return Write(store.name_group(app, name), {store.NAMED: id.encode()}, {store.NAMED: None}, ttl=ttl)


async def find(app: Runtime, name: str) -> str | None:
    [id] = await app.backend.need_ledger("A workflow").get(store.name_group(app, name), store.NAMED)
    return None if id is None else id.decode()


async def claim(app: Runtime, name: str, ttl: float) -> str:
    """Returns the id that the name points to, and reserves a new one if there is none.

    The reservation expires after `ttl`, unless a workflow is stored under it by then.
    """
    while (id := await find(app, name)) is None:
        id = new_id(app, name)
        if await app.backend.need_ledger("A workflow").write([claim_write(app, name, id, ttl)]) != [None]:
            break
    return id
