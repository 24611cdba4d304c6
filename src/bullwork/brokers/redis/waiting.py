"""How an idle worker learns of work without polling for it."""

from __future__ import annotations

import asyncio
import base64
import math
import random
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import redis

from bullwork.bridge import cancel_and_wait
from bullwork.brokers.redis.client import Client
from bullwork.brokers.redis.subscriptions import Subscriptions

_LONGEST_BLOCK = 5.0
_LONGEST_COURTESY = 0.05


class Lookout:
    """Blocks on each queue's list, since Bull's retries and its old producers announce nothing.

    The blocking command moves the list's last id onto itself. It takes nothing, so it can be dropped at any
    moment, and the claim that follows keeps the order between queues.
    """

    def __init__(self, client: Client, subscriptions: Subscriptions, queues: Sequence[str]) -> None:
        self._client = client
        self._news = asyncio.Event()
        self._wanted = asyncio.Event()
        self._due = math.inf
        self._courtesy = 0.0
        # A block is renewed only to notice a dead connection, so many queues each do it less often.
        self._longest_block = min(_LONGEST_BLOCK * math.ceil(len(queues) / 5), 60)
        self._woken_by_list = False
        self._listening = ExitStack()
        for queue in queues:
            channel = client.base(queue) + "delayed"
            self._listening.enter_context(subscriptions.listening(channel, self._hear_due))
        self._tasks = [asyncio.create_task(self._watch(queue)) for queue in queues]

    def claimed(self, count: int, due_in: float | None) -> None:
        # A push wakes every idle worker. Those that keep losing the race look a little later each time,
        # so that a large idle fleet does not multiply the load.
        if count:
            self._courtesy = 0.0
        elif self._woken_by_list:
            self._courtesy = min(2 * self._courtesy + 0.0005, _LONGEST_COURTESY)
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
            # If this clock is off, the next claim corrects the time from the server's.
            due_in = 0 if payload is None else float(payload) / 1000 - time.time()
            if (due := time.monotonic() + due_in) < self._due:
                self._due = due
                self._news.set()

    async def _watch(self, queue: str) -> None:
        while True:
            try:
                await self._block_on(queue)
            except (redis.RedisError, OSError) as error:
                self._client.failure(error)
                await asyncio.sleep(0.25)
            self._hear_due(None)

    async def _block_on(self, queue: str) -> None:
        """Returns if the queue has moved to another server."""
        client = self._client
        base = client.base(queue)
        key = base + "wait"
        # Bull's getWorkers() finds workers by this name.
        bull_name = base.removeprefix(f"{client.namespace}:")[:-1]
        name = f"{client.namespace}:{base64.b64encode(bull_name.encode()).decode()}"
        node = await client.topology.node_for(key)
        wire = await client.connections.dedicated(node)
        try:
            with suppress(redis.ResponseError):
                await wire.ask(("CLIENT", "SETNAME", name))
            while node == await client.topology.node_for(key):
                await self._wanted.wait()
                if self._courtesy > 0.001:
                    await asyncio.sleep(random.uniform(0, self._courtesy))
                command = ("BLMOVE", key, key, "RIGHT", "RIGHT", self._longest_block)
                if await wire.ask(command, self._longest_block) is not None:
                    self._woken_by_list = True
                    self._wanted.clear()
                    self._news.set()
        finally:
            wire.close()
