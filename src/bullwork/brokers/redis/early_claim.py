"""An early claim: one that an idle worker sends before there is a job, so that Redis runs it as soon as one arrives.

Redis runs a connection's commands in order. So a claim that is sent behind a blocking command, or *block*, waits until
that command returns. Each queue has its own block, and each block gets a *copy* of the claim.

A command cannot be taken back. So if the worker must stop claiming, or has another reason to claim, it sends the same
claim *directly*, on a free connection. Only the first of them to reach exchange.lua does anything.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import redis

from bullwork.brokers.redis.client.link import Command, Link

# The copies of earlier claims stay behind a block until it ends, and Redis then spends a moment on each.
_MOST_COPIES_BEHIND_A_BLOCK = 3


def latest_claim_key(first_base: str, holder: str) -> str:
    """The key in which exchange.lua notes a worker's latest early claim. No copy runs while the key is missing."""
    return f"{first_base}bw:early:{holder}"


@dataclass(eq=False)
class EarlyClaim:
    number: int
    #: What is sent as a copy.
    command: Command
    #: Called just before the reply to a copy is read, which takes a while if the jobs are large.
    on_arriving: Callable[[], None]
    #: Called when a copy has been answered, whether or not it ran.
    on_answer: Callable[[], None]
    #: False once the worker has asked for this claim's jobs. It then sends no more copies, and needs neither callback.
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
            # Perhaps the server has lost its scripts. The direct claim loads them again, or else reports the error.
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


class Blocks:
    """Runs a worker's blocking commands, and puts a copy of its early claim behind each."""

    def __init__(self) -> None:
        self._claim: EarlyClaim | None = None
        self._has_new_claim = asyncio.Event()
        #: Each connection that is blocked now, with the claims that have a copy behind its block.
        self._blocked: dict[Link, list[EarlyClaim]] = {}

    def add_claim(self, claim: EarlyClaim) -> None:
        """Copies go behind the current blocks, and behind later ones for as long as the claim is open."""
        self._claim = claim
        self._has_new_claim.set()

    async def block(self, link: Link, command: Command, seconds: float) -> tuple[bool, bool]:
        """Runs a command that blocks for up to `seconds`. Returns whether it saw a job, and whether a copy ran."""
        claims = self._blocked[link] = []
        saw_job, has_claimed, refusal = False, False, None
        try:
            try:
                await link.tell(command, *self._new_copy(claims))
                saw_job = await link.receive(seconds) is not None
            except redis.ResponseError as error:
                refusal = error  # The copies behind the block run all the same, so their replies are read first.
            finally:
                del self._blocked[link]
            for claim in claims:
                has_claimed = await claim.read_answer(link) or has_claimed
        finally:
            for claim in claims:
                claim.forget_copy()
        if refusal is not None:
            raise refusal
        return saw_job, has_claimed

    async def send_copies(self) -> None:
        """Runs until cancelled. It sends each new claim to the connections that are already blocked."""
        while await self._has_new_claim.wait():
            self._has_new_claim.clear()
            for link in list(self._blocked):
                if link in self._blocked and (commands := self._new_copy(self._blocked[link])):
                    # The task that reads this connection gets the same error, and deals with it.
                    with suppress(redis.RedisError, OSError):
                        await link.tell(*commands)

    def _new_copy(self, claims: list[EarlyClaim]) -> list[Command]:
        """If a block with these claims needs a copy of the current one, adds it to them and returns what to send."""
        claim = self._claim
        if claim is None or not claim.is_open or claim.reply is not None:
            return []
        if claim in claims or len(claims) >= _MOST_COPIES_BEHIND_A_BLOCK:
            return []
        claims.append(claim)
        claim.copies += 1
        return [claim.command]
