"""Copies of the nodes that a worker needs to make effects, in pages that are small enough to read unseen.

A page is for a run of steps. It has their nodes and the nodes that they start, without the data of first steps. Nodes
that do not fit are left out, and what needs them is then owed.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from bullwork.client.runtime import Runtime
from bullwork.support.stored import readable
from bullwork.workflow import store
from bullwork.workflow.nodes import Node
from bullwork.workflow.store import Header, StoredWorkflow

_STEPS = 128
_MOST_STARTED = 16
_NODE_BYTES = 4 * 1024
_PAGE_BYTES = 64 * 1024
# Counted as stored, and each page as at least `_LEAST_BYTES`.
_CACHE_BYTES = 4 * 1024 * 1024
_LEAST_BYTES = 1024


class Page(msgspec.Struct, gc=False):
    header: Header
    nodes: dict[str, Node]


_decode = msgspec.msgpack.Decoder(Page).decode

#: A workflow's id and a page's number.
PageId = tuple[str, int]


def page_of(workflow: str, step: str) -> PageId:
    return workflow, int(step) // _STEPS


def encoded_pages(header: Header, nodes: Mapping[str, Node]) -> Iterator[tuple[str, bytes]]:
    """Each with its key in the workflow's group."""
    for first in range(0, header.steps if len(store.encode(header)) < _NODE_BYTES else 0, _STEPS):
        page, room = Page(header, {}), _PAGE_BYTES
        for key in map(str, range(first, min(first + _STEPS, header.steps))):
            node = nodes[key]
            if len(node.next or ()) > _MOST_STARTED:
                continue
            page.nodes.setdefault(key, Node(next=node.next, into=node.into))
            for following in node.next or ():
                started = nodes[following]
                if len(started.data) < _NODE_BYTES and (size := len(store.encode(started))) < min(_NODE_BYTES, room):
                    page.nodes[following], room = started, room - size
        yield f"p{first // _STEPS}", store.encode(page)


class PageCache:
    """Pages never change, so all that matters is which to forget: those that were wanted longest ago."""

    def __init__(self, app: Runtime) -> None:
        self._app = app
        self._ledger = app.backend.need_ledger("A workflow")
        #: Each with its workflow and its size. A page that is missing or unreadable has no nodes.
        self.pages: OrderedDict[PageId, tuple[StoredWorkflow, dict[str, Node], int]] = OrderedDict()
        self._size = 0

    def lacks(self, ids: Iterable[PageId]) -> list[PageId]:
        missing = []
        for id in ids:
            if id in self.pages:
                self.pages.move_to_end(id)
            else:
                missing.append(id)
        return missing

    async def read(self, ids: list[PageId]) -> None:
        workflows = [StoredWorkflow(self._app, workflow) for workflow, _ in ids]
        requests = [(stored.group, (f"p{number}",)) for stored, (_, number) in zip(workflows, ids, strict=True)]
        values = (await self._ledger.read(requests)).values
        for id, stored, [value] in zip(ids, workflows, values, strict=True):
            if id not in self.pages:
                if page := readable(_decode, value):
                    stored.header = page.header
                size = max(len(value or b""), _LEAST_BYTES)
                self.pages[id] = stored, page.nodes if page else {}, size
                self._size += size
        while self._size > _CACHE_BYTES:
            self._size -= self.pages.popitem(last=False)[1][2]
