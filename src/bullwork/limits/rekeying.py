"""After a deploy that changes a `fair_key` or an `order_key`, gives the waiting jobs their new keys.

A worker does this once, as it starts. So the code that was started last decides, and two versions that run side by side
do not undo each other's work.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from bullwork.brokers.contracts import MAX_BATCH, Backend, Keys
from bullwork.brokers.contracts.permits import Change, Request, Return, Rule
from bullwork.brokers.slicing import slices
from bullwork.model.definition import TaskDefinition
from bullwork.model.keys import GIVEN, KeyRule
from bullwork.model.message import Message, State, new_id
from bullwork.worker.background import ERROR_PAUSE, RetryLoop
from bullwork.worker.contracts import Service
from bullwork.worker.controls import Controls

log = logging.getLogger("bullwork.worker")

_LEASE = 15.0
_ONE_AT_A_TIME = Rule(concurrency=1)


class Rekeying(Service):
    def __init__(self, backend: Backend, keys: Keys, tasks: Mapping[str, TaskDefinition], controls: Controls) -> None:
        self._keys, self._tasks, self._controls = keys, tasks, controls
        self._jobs, self._permits = backend.need_jobs("A key"), backend.need_permits("A key")
        self._token = new_id()
        self._is_done = False

    def is_busy(self) -> bool:
        return not (self._is_done or self._controls.is_stopping())

    async def run(self) -> None:
        retries = RetryLoop("apply changed keys")
        while not self._is_done:
            try:
                await self._follow_all()
            except Exception as error:
                retries.failed(error)
                await asyncio.sleep(ERROR_PAUSE)
            else:
                retries.worked()

    async def _follow_all(self) -> None:
        queues, is_done = self._controls.settings.queues, True
        for queue, rules in zip(queues, await self._keys.rules(queues), strict=True):
            if outdated := {text: own for text in rules if (own := self._own_rule(text))}:
                is_done &= await self._follow(queue, outdated)
        self._is_done = is_done
        if self._controls.settings.burst:
            self._controls.pump.look_for_work()
        await asyncio.sleep(0 if is_done else 0.25)

    def _own_rule(self, text: str) -> KeyRule | None:
        """Returns this code's rule for jobs that were stored with that rule, or None if it gives the same keys."""
        rule = KeyRule.parse(text)
        if (task := self._tasks.get(rule.task)) is None:
            return None
        own = task.key_rule(is_fair_given=rule.fair == GIVEN, is_order_given=rule.order == GIVEN)
        return None if own[:2] == rule[:2] else own

    async def _follow(self, queue: str, outdated: Mapping[str, KeyRule]) -> bool:
        """Returns False if another worker is rekeying the queue. Two at once would mix up the order."""
        if not await self._take_lock(queue):
            return False
        try:
            seen: set[str] = set()
            # Jobs move between states, and so can slip past one listing.
            while messages := [each for each in await self._list(queue, outdated) if each.id not in seen]:
                seen.update(each.id for each in messages)
                for some in slices(sorted(messages, key=lambda each: each.enqueued_at), MAX_BATCH):
                    if not await self._take_lock(queue):
                        return False
                    await self._keys.rekey(some)
                    await self._rekey_merged_calls(queue, some)
            for text in outdated:
                await self._keys.forget_rule(queue, text)
        finally:
            returned = [Return(self._token, self._token)]
            await self._permits.change([Change("rekeying:", queue, _ONE_AT_A_TIME, returned)], _LEASE)
        if seen:
            log.info("Gave %d jobs of queue %r the keys that their tasks have now.", len(seen), queue)
        self._controls.pump.look_for_work()
        return True

    async def _rekey_merged_calls(self, queue: str, rekeyed: Sequence[Message]) -> None:
        """A debounced job may have been given other arguments after it was listed, and those may have other keys.
        Now that the job has the new rule, only calls with its keys can be merged into it, so one more look is enough.
        """
        for ids in slices([each.id for each in rekeyed if each.options.debounce and each.options.key_rule]):
            changed = []
            for message in [record.message for record in await self._jobs.get(queue, ids) if record]:
                if message.options.key_rule:
                    latest = self._rekeyed(message, KeyRule.parse(message.options.key_rule))
                    if latest.options != message.options:
                        changed.append(latest)
            if changed:
                await self._keys.rekey(changed)

    async def _take_lock(self, queue: str) -> bool:
        request = Request(self._token, self._token, "", has_turn=True, is_last=True)
        [answer] = await self._permits.change([Change("rekeying:", queue, _ONE_AT_A_TIME, (), [request])], _LEASE)
        return answer.granted[0]

    async def _list(self, queue: str, outdated: Mapping[str, KeyRule]) -> list[Message]:
        """Returns the jobs with their new keys and without their data. Each order key's jobs are in order."""
        scheduled: dict[str, Message] = {}
        others: dict[str, Message] = {}
        async for records in self._keys.unfinished(self._jobs, queue):
            await self._take_lock(queue)
            for record in records:
                if rule := outdated.get(record.message.options.key_rule or ""):
                    found = scheduled if record.state is State.SCHEDULED else others
                    found[record.message.id] = self._rekeyed(record.message, rule)
        return list((others | scheduled).values())

    def _rekeyed(self, message: Message, rule: KeyRule) -> Message:
        task, options = self._tasks[rule.task], message.options
        try:
            fair, order = task.keys_of(task.parameters.decode(message.data), rule, options)
        except Exception:  # Users' validators run here. The job keeps its keys, and its worker reports the error.
            return replace(message, data=b"")
        text = str(rule) if rule.fair or rule.order else None
        return replace(message, data=b"", options=replace(options, fair_key=fair, order_key=order, key_rule=text))
