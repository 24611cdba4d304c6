"""A claim that an idle worker sends before there is a job, so that Redis runs it the moment that one arrives.

A copy of the claim waits behind the blocking command of each queue. If the worker has another reason to claim, or must
stop claiming, it sends the same claim directly. Only the first of them to reach exchange.lua does anything.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import redis

from bullwork.brokers.redis.client.link import Command, Link


@dataclass(eq=False)
class EarlyClaim:
    number: int
    command: Command
    #: Called when a blocking command has returned, and the reply of the copy behind it is about to be read.
    on_arriving: Callable[[], None]
    #: Called when a copy has been answered, whether or not it ran.
    on_answer: Callable[[], None]
    #: False once the worker has begun to collect this claim. No more copies are sent then.
    is_open: bool = True
    #: How many copies have been sent and not answered.
    copies: int = 0
    #: The reply of the copy that ran.
    reply: Any = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def read_answer(self, link: Link) -> bool:
        """Reads the reply to one copy. Returns whether that copy ran."""
        if self.is_open:
            self.on_arriving()
        try:
            reply = await link.receive()
        except redis.ResponseError:
            # Perhaps the server has lost its scripts. The direct claim mends that, or else reports the error.
            reply = None
        self.reply = reply or self.reply
        if self.is_open:
            self.on_answer()
        return reply is not None

    def forget_copy(self) -> None:
        """The copy has been answered, or its connection is gone."""
        self.copies -= 1
        self._changed.set()

    async def wait_for_reply(self) -> Any:
        """Call it once a copy is known to have run. Returns None if its reply was lost."""
        while self.reply is None and self.copies:
            self._changed.clear()
            await self._changed.wait()
        return self.reply
