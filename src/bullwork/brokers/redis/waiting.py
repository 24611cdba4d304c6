"""How an idle worker learns of work without polling for it."""

from __future__ import annotations

import asyncio
import base64
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing, suppress
from functools import partial

import redis

from bullwork.brokers.redis.client.address import Node
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.subscriptions import Subscriptions
from bullwork.brokers.redis.client.tracking import ListTracker
from bullwork.support.bridge import cancel_and_wait

#: Up to this many queues, each has a connection of its own, by which Bull's getWorkers() sees the worker.
MOST_BLOCKED_QUEUES = 20
_LONGEST_BLOCK = 5.0
_LONGEST_BACKOFF = 0.05


class IdleWaiter:
    """Watches each queue's list, since Bull's retries and its old producers announce nothing.

    For a few queues, a blocking command moves each list's last id onto itself. For many, Redis reports which
    lists change. Neither takes anything, so either can be dropped at any moment, and the claim that follows
    keeps the order between queues.
    """

    def __init__(self, client: Client, subscriptions: Subscriptions, queues: Sequence[str]) -> None:
        self._client = client
        self._news = asyncio.Event()
        self._wanted = asyncio.Event()
        # Only a claim tells when the next job or line is due, so the first wait ends at once.
        self._due = 0.0
        self._backoff = 0.0
        # A block is renewed only to notice a dead connection, so many queues each do it less often.
        self._longest_block = _LONGEST_BLOCK * math.ceil(len(queues) / 5)
        self._woken_by_list = False
        self._listening = ExitStack()
        for queue in queues:
            channel = client.base(queue) + "delayed"
            self._listening.enter_context(subscriptions.listening(channel, self._hear_due))
        watches: list[Callable[[], Awaitable[None]]] = [partial(self._block_on, queue) for queue in queues]
        if len(queues) > MOST_BLOCKED_QUEUES:
            watches = [partial(self._track, [client.base(queue) + "wait" for queue in queues])]
        self._tasks = [asyncio.create_task(self._repeat(watch)) for watch in watches]

    def claimed(self, count: int, due_in: float | None) -> None:
        # A push wakes every idle worker. Those that keep losing the race look a little later each time,
        # so that a large idle fleet does not multiply the load.
        if count:
            self._backoff = 0.0
        elif self._woken_by_list:
            self._backoff = min(2 * self._backoff + 0.0005, _LONGEST_BACKOFF)
        self._woken_by_list = False
        if due_in is not None:
            self._due = min(self._due, time.monotonic() + due_in)

    async def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            while (left := min(deadline, self._due) - time.monotonic()) > 0 and not self._woken_by_list:
                self._news.clear()
                self._wanted.set()
                timer = asyncio.get_running_loop().call_later(left, self._news.set)
                try:
                    await self._news.wait()
                finally:
                    timer.cancel()
            if self._due <= time.monotonic():
                self._due = math.inf
        finally:
            self._wanted.clear()

    async def close(self) -> None:
        self._listening.close()
        await cancel_and_wait(*self._tasks)

    def _hear_due(self, payload: bytes | None) -> None:
        with suppress(ValueError):
            due_in = 0 if payload is None else float(payload) / 1000 - self._client.clock.estimate()
            if (due := time.monotonic() + due_in) < self._due:
                self._due = due
                self._news.set()

    async def _repeat(self, watch: Callable[[], Awaitable[None]]) -> None:
        """Whatever ends a watch, it may have missed something. One that always fails thus becomes a slow poll."""
        pause = 0.0
        while True:
            began = time.monotonic()
            try:
                await watch()
            except (redis.RedisError, OSError) as error:
                self._client.failure(error)
                pause = min(pause + 0.25, 1) if time.monotonic() < began + 1 else 0.25
                await asyncio.sleep(pause)
            self._hear_due(None)

    async def _until_wanted(self) -> None:
        await self._wanted.wait()
        if self._backoff > 0.001:
            await asyncio.sleep(random.uniform(0, self._backoff))

    def _found_work(self) -> None:
        self._woken_by_list = True
        self._wanted.clear()
        self._news.set()

    async def _block_on(self, queue: str) -> None:
        """Returns if the queue has moved to another server."""
        client = self._client
        base = client.base(queue)
        key = base + "wait"
        # Bull's getWorkers() finds workers by this name.
        bull_name = base.removeprefix(f"{client.namespace}:")[:-1]
        name = f"{client.namespace}:{base64.b64encode(bull_name.encode()).decode()}"
        node = await client.topology.node_for(key)
        link = await client.connections.dedicated(node)
        try:
            with suppress(redis.ResponseError):
                await link.ask(("CLIENT", "SETNAME", name))
            while node == await client.topology.node_for(key):
                await self._until_wanted()
                command = ("BLMOVE", key, key, "RIGHT", "RIGHT", self._longest_block)
                if await link.ask(command, self._longest_block) is not None:
                    self._found_work()
        finally:
            await link.close()

    async def _track(self, keys: list[str]) -> None:
        """Returns if a queue has moved to another server."""
        by_node: dict[Node, list[str]] = {}
        for key in keys:
            by_node.setdefault(await self._client.topology.node_for(key), []).append(key)
        tasks = [asyncio.create_task(self._track_on(*each)) for each in by_node.items()]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            await cancel_and_wait(*tasks)

    async def _track_on(self, node: Node, keys: list[str]) -> None:
        async with aclosing(ListTracker(self._client, node, keys)) as tracker:
            await tracker.start()
            while not await tracker.has_moved():
                await self._until_wanted()
                if await tracker.finds_jobs():
                    self._found_work()
