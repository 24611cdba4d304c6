"""Pages hold what a worker needs of a workflow's graph in order to give its steps effects.

A page has the edges of 64 consecutive steps, and is small enough to read without knowing its size. Edges that do not
fit are left out, and the follow-up of that step is then deferred.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec import Raw

from bullwork.brokers.contracts import Ledger
from bullwork.workflow import store
from bullwork.workflow.nodes import Node
from bullwork.workflow.store import Header

_STEPS = 64
_MOST_STARTED = 16
_EDGES_BYTES = 4 * 1024
_PAGE_BYTES = 32 * 1024
_CACHE_BYTES = 8 * 1024 * 1024
# What the cache takes for a page, besides its bytes.
_OVERHEAD = 250


class StepEdges(msgspec.Struct, array_like=True, gc=False):
    """A step's node with only its edges, and the nodes of the steps that it starts."""

    node: Node
    started: list[Node]


class _Page(msgspec.Struct, gc=False):
    header: Header
    #: The encoded `StepEdges` of each step, or None where they did not fit.
    links: list[Raw]


_decode_page = msgspec.msgpack.Decoder(_Page).decode
_decode_edges = msgspec.msgpack.Decoder(StepEdges | None).decode

#: A workflow's id and a page's number.
PageId = tuple[str, int]


def page_of(workflow: str, step: str) -> PageId:
    return workflow, int(step) // _STEPS


def encoded_pages(header: Header, nodes: Mapping[str, Node]) -> Iterator[tuple[str, bytes]]:
    """Yields each page with its key in the workflow's group. A workflow with a very large header has none."""
    for first in range(0, header.steps if len(store.encode(header)) < _EDGES_BYTES else 0, _STEPS):
        links, room = [], _PAGE_BYTES
        for number in range(first, min(first + _STEPS, header.steps)):
            link = store.encode(_edges_of(nodes[str(number)], nodes))
            links.append(Raw(link if len(link) <= min(room, _EDGES_BYTES) else store.encode(None)))
            room -= len(links[-1])
        yield f"p{first // _STEPS}", store.encode(_Page(header, links))


def _edges_of(node: Node, nodes: Mapping[str, Node]) -> StepEdges | None:
    if len(starts := node.next or ()) > _MOST_STARTED:
        return None
    started = [Node(each.call, each.data, each.result_slot) for each in map(nodes.__getitem__, starts)]
    if any(each.call is None or len(each.data) > _EDGES_BYTES for each in started):
        return None
    return StepEdges(Node(next=node.next, into=node.into), started)


class PageCache:
    """Keeps pages as they are stored, since they never change, and drops the least recently used."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        #: Empty for a page that does not exist.
        self.pages: OrderedDict[PageId, bytes] = OrderedDict()
        self._size = 0
        #: The page that was decoded last. The members of a group share a page, and end one after another.
        self._decoded: tuple[PageId, _Page] | None = None

    def lacks(self, ids: Iterable[PageId]) -> list[PageId]:
        missing = []
        for id in ids:
            if id in self.pages:
                self.pages.move_to_end(id)
            else:
                missing.append(id)
        return missing

    async def read(self, ids: list[PageId]) -> None:
        reading = await self._ledger.read([(store.group_of(workflow), (f"p{number}",)) for workflow, number in ids])
        for id, [value] in zip(ids, reading.values, strict=True):
            if id not in self.pages:
                self.pages[id] = page = value or b""
                self._size += len(page) + _OVERHEAD
        while self._size > _CACHE_BYTES:
            self._size -= len(self.pages.popitem(last=False)[1]) + _OVERHEAD

    def edges(self, id: PageId, step: str) -> tuple[Header, StepEdges] | None:
        """None if the page is not in the cache, or the step's edges did not fit in it."""
        if self._decoded is None or self._decoded[0] != id:
            if not (stored := self.pages.get(id)):
                return None
            self._decoded = id, _decode_page(stored)
        page = self._decoded[1]
        link = _decode_edges(page.links[int(step) % _STEPS])
        return (page.header, link) if link else None
