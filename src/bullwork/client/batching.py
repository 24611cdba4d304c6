"""Stores together the jobs that many coroutines or threads enqueue one by one, so that they share a commit."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping, Sequence

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Broker
from bullwork.model.message import Message
from bullwork.support.shared_calls import SharedCalls

#: Up to this many callers are served faster side by side. A thread pays more to join a batch, as it must be woken.
FEW_COROUTINES, FEW_THREADS = 2, 8
#: A larger job gains little from a batch, and would keep the others in it waiting.
LARGEST_JOB = 64 * 1024


async def _store(to: tuple[Broker, str], messages: Sequence[Message]) -> Sequence[Message]:
    await to[0].enqueue(messages)
    return messages


_enqueues = SharedCalls(_store, MAX_BATCH, MAX_BATCH_BYTES, few_coroutines=FEW_COROUTINES, few_threads=FEW_THREADS)


class Batching:
    """Has a broker's `enqueue`, but lets a lone job share a batch with those of other callers.

    It is only for jobs with a new id and no dedupe key. Any other could make a batch wait for a lock that a user's
    transaction holds, and may not be safe to send again.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        await (self.enqueue_one(messages[0]) if len(messages) == 1 else self._broker.enqueue(messages))
        return {}

    def enqueue_one(self, message: Message) -> Awaitable[object]:
        if (size := len(message.data)) > LARGEST_JOB:
            return self._broker.enqueue((message,))
        return _enqueues.call((self._broker, message.queue), message, size)
