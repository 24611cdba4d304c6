"""Lists the workflows that are running or can be resumed."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import MAX_BATCH
from bullwork.brokers.slicing import slices
from bullwork.client.page import ListPage
from bullwork.client.queue import parse_state
from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption
from bullwork.model.message import State
from bullwork.support import checks, clock
from bullwork.workflow import snapshots, store
from bullwork.workflow.snapshots import WorkflowInfo
from bullwork.workflow.store import StoredWorkflow

log = logging.getLogger("bullwork")

_STATES = (State.STARTED, State.FAILURE, State.REVOKED)
#: A filtered page ends after searching for this long, and says where to carry on.
SEARCH_TIME = 1.0
_UNREADABLE = (msgspec.DecodeError, ValueError)


class WorkflowPage(ListPage[WorkflowInfo]):
    """Workflows, newest first. Pass `cursor` back for the next page; it is None after the last."""


async def page(app: Runtime, state: State | str | None, match: str, limit: int, cursor: str | None) -> WorkflowPage:
    """A cursor is the stored id of the last workflow that was looked at."""
    limit = checks.count("limit", limit, least=1, most=MAX_BATCH)
    state = None if state is None else _checked_state(state)
    match = "" if isinstance(match, str) and not match.strip() else checks.name("match", match).casefold()
    ids = await _open_ids(app, cursor)
    deadline = clock.monotonic() + SEARCH_TIME if state or match else math.inf
    found: list[WorkflowInfo] = []
    for some in slices(ids, store.SLICE if state or match else limit):
        loaded = await _load(app, some)
        for id in some:
            stored = loaded.get(id)
            if stored and _may_match(stored, state, match) and (info := await _info(stored)):
                found += [info] if state in (None, info.state) else []
            if len(found) == limit or clock.monotonic() > deadline:
                return WorkflowPage(found, None if id == ids[-1] else id)
    return WorkflowPage(found, None)


def _checked_state(given: State | str) -> State:
    if (state := parse_state(given, _STATES)) not in _STATES:
        raise InvalidOption(
            f"Only workflows that are running or can be resumed are listed, so the state cannot be {state}. "
            f"Give one of: {', '.join(_STATES)}."
        )
    return state


async def _open_ids(app: Runtime, cursor: str | None) -> list[str]:
    if cursor is not None and not checks.name("cursor", cursor).startswith(store.PREFIXES):
        raise InvalidOption(f"{cursor!r} is not the cursor of a page of workflows.")
    ids = await app.backend.need_ledger("Listing workflows").items(store.OPEN)
    wanted = ids if cursor is None else [id for id in ids if _age_order(id) < _age_order(cursor.strip())]
    return sorted(wanted, key=_age_order, reverse=True)


def _age_order(id: str) -> str:
    """After its prefix, an id starts with the time."""
    return id.partition("-")[2]


async def _load(app: Runtime, ids: Sequence[str]) -> dict[str, StoredWorkflow]:
    try:
        found = await store.load(app.backend.need_ledger("A workflow"), [StoredWorkflow(app, id) for id in ids])
    except _UNREADABLE as error:
        if len(ids) > 1:
            return {id: stored for each in ids for id, stored in (await _load(app, [each])).items()}
        _warn_unreadable(ids[0], error)
        return {}
    return {stored.id: stored for stored in found}


def _may_match(stored: StoredWorkflow, state: State | None, match: str) -> bool:
    """Filters by the header and the marks alone, so that the steps of most workflows need not be read."""
    if stored.is_intact and state not in (None, State.STARTED):
        return False
    header = stored.header
    return not match or any(match in text.casefold() for text in (header.name or stored.id, *header.tasks))


async def _info(stored: StoredWorkflow) -> WorkflowInfo | None:
    try:
        return await snapshots.workflow_info(stored)
    except _UNREADABLE as error:
        _warn_unreadable(stored.id, error)
        return None


def _warn_unreadable(id: str, error: Exception) -> None:
    log.warning("Workflow %r is not listed, as it cannot be read: %s.", id, error)
