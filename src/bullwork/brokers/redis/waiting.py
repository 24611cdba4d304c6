"""How an idle worker learns of work without polling for it."""

from __future__ import annotations

import asyncio
import base64
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import redis

from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.subscriptions import Subscriptions
from bullwork.brokers.redis.early_claim import Blocks
from bullwork.brokers.redis.tracking import QueueTracker
from bullwork.brokers.slicing import grouped
from bullwork.support.bridge import cancel_and_wait, run_until_first_ends

#: Up to this many queues, each has a connection of its own, by which Bull's getWorkers() sees the worker.
MOST_BLOCKED_QUEUES = 20
# A little under the default `reserve_timeout`, so that the early claim behind a block also serves as the worker's poll.
_LONGEST_BLOCK = 4.5
_LONGEST_BACKOFF = 0.05
# How many turns of the loop a quick job needs, from the reply that brings it until its outcome is sent.
_TURNS_OF_A_QUICK_JOB = 3


class IdleWaiter:
    """Watches each queue's list, since Bull's retries and its old producers announce nothing.

    For a few queues, a blocking command moves each list's last id onto itself. For many, Redis reports which
    lists change. Neither takes a job. Only a claim does, which also leases it and keeps the order between queues.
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
        #: Whether a list has been seen to have jobs since the latest claim.
        self.is_woken_by_list = False
        #: The queues that may have something to claim. Only key tracking ever rules one out.
        self.queues_in_use = set(queues)
        self.blocks = Blocks()
        #: When the latest wait began, or else when an early claim last ran.
        self._idle_since = 0.0
        self._listening = ExitStack()
        for queue in queues:
            channel = client.base(queue) + "delayed"
            self._listening.enter_context(subscriptions.listening(channel, self._hear_due))
        watches: list[Callable[[], Awaitable[None]]] = [partial(self._block_on, queue) for queue in queues]
        if len(queues) > MOST_BLOCKED_QUEUES:
            watches = [partial(self._track, queues)]
        self._tasks = [asyncio.create_task(self._repeat(watch)) for watch in watches]
        self._tasks.append(asyncio.create_task(self.blocks.send_copies()))

    def claimed(self, count: int, due_in: float | None) -> None:
        # A push wakes every idle worker. Those that keep losing the race look a little later each time,
        # so that a large idle fleet does not multiply the load.
        if count:
            self._backoff = 0.0
        elif self.is_woken_by_list:
            self._backoff = min(2 * self._backoff + 0.0005, _LONGEST_BACKOFF)
        self.is_woken_by_list = False
        if due_in is not None:
            self._wake_in(due_in)

    async def wait(self, timeout: float) -> None:
        self._idle_since = time.monotonic()
        try:
            while (left := min(self._idle_since + timeout, self._due) - time.monotonic()) > 0:
                if self.is_woken_by_list:
                    break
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
            self._wake_in(0 if payload is None else float(payload) / 1000 - self._client.clock.estimate())

    def _wake_in(self, seconds: float) -> None:
        if (due := time.monotonic() + seconds) < self._due:
            self._due = due
            self._news.set()

    async def _repeat(self, watch: Callable[[], Awaitable[None]]) -> None:
        """A watch that ends may have missed a job, so the worker is woken. If it always fails, that is a slow poll."""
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
        self.is_woken_by_list = True
        self._wanted.clear()
        self._news.set()

    async def _block_on(self, queue: str) -> None:
        """Returns if the queue has moved to another server."""
        client = self._client
        base = client.base(queue)
        key = base + "wait"
        block = ("BLMOVE", key, key, "RIGHT", "RIGHT", self._longest_block)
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
                saw_job, has_claimed = await self.blocks.block(link, block, self._longest_block)
                if has_claimed:
                    # The early claim has told the worker itself, so the current wait starts over instead of ending.
                    self._idle_since, self.is_woken_by_list = time.monotonic(), saw_job
                    # The next block can wait until the outcome of a quick job is on its way.
                    for _ in range(_TURNS_OF_A_QUICK_JOB):
                        await asyncio.sleep(0)
                elif saw_job:
                    self._found_work()
        finally:
            await link.close()

    async def _track(self, queues: Sequence[str]) -> None:
        """Returns if a queue has moved to another server."""
        client = self._client
        by_node = grouped([(await client.topology.node_for(client.base(queue)), queue) for queue in queues])
        trackers = [
            QueueTracker(client, node, own, self.queues_in_use, self._until_wanted, self._found_work)
            for node, own in by_node.items()
        ]
        await run_until_first_ends(*(tracker.run() for tracker in trackers))
