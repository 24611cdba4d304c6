"""New jobs, in the form that functions/enqueuing.sql takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from bullwork.brokers.contracts import Write
from bullwork.brokers.postgres.ledger import Change, change_of
from bullwork.brokers.postgres.names import QueueKey, queue_key, shared_prefix
from bullwork.brokers.postgres.statements import to_json
from bullwork.brokers.slicing import grouped
from bullwork.model.debounce import likeness
from bullwork.model.message import Message, new_id


class _Traits(msgspec.Struct, omit_defaults=True, gc=False):
    """What the SQL functions need to know about a job, since they do not read its options."""

    eta: float | None = None
    priority: int = 0
    lifo: bool = False
    expires_at: float | None = None
    has_follow_up: bool = False
    line: str | None = None
    dedupe_key: str | None = None
    dedupe_until: float | None = None
    debounce_max: float | None = None
    likeness: str | None = None
    fair_key: str | None = None
    order_key: str | None = None


_PLAIN = _Traits()


class Batch(msgspec.Struct, omit_defaults=True):
    queue: int
    namespace: str
    name: str
    #: Each is a key, task, data, enqueued_at and options, and then its traits if it has any.
    jobs: list[tuple[Any, ...]]
    has_dedupe_keys: bool = False
    #: The rules by which the jobs got their fair keys and order keys. None if no job has such a key.
    key_rules: set[str] | None = None
    #: A batch that is sent again is normally recognized by its jobs' ids. If one of its jobs is deleted as soon as it
    #: finishes, the batch is recognized by this name instead.
    receipt: str | None = None


class _Document(msgspec.Struct, omit_defaults=True):
    batches: list[Batch]
    writes: list[Change] = []
    identity: str | None = None


class Answer(msgspec.Struct):
    #: As from `Broker.enqueue`.
    existing: dict[str, str] = {}
    stored: bool = True
    #: Set if the call ran in another database than the one that `identity` stands for. It is that database's name.
    other_database: str | None = None


read_answer = msgspec.json.Decoder(Answer).decode


def batch_of(queue: QueueKey, messages: Sequence[Message]) -> Batch:
    batch = Batch(queue.number, queue.namespace, queue.name, [])
    add, prefix = batch.jobs.append, queue.prefix
    options = eta = None
    shared: tuple[object, ...] = ()
    for message in messages:
        # Jobs in a row with the same options share their encoding. The exception is a dedupe window, which ends at a
        # different time for each job.
        if message.options is not options or message.eta != eta or message.options.dedupe_window:
            options, eta = message.options, message.eta
            shared = (msgspec.json.encode(options),)
            if options.discard and batch.receipt is None:
                batch.receipt = f"receipt:{new_id()}"
            if (traits := _traits_of(queue, message)) != _PLAIN:
                shared += (traits,)
                batch.has_dedupe_keys |= traits.dedupe_key is not None
                if traits.fair_key or traits.order_key:
                    batch.key_rules = (batch.key_rules or set()) | ({options.key_rule} if options.key_rule else set())
        add((prefix + message.id, message.task, message.data, message.enqueued_at, *shared))
    return batch


def batches_of(namespace: str, messages: Sequence[Message]) -> list[Batch]:
    by_queue = grouped((message.queue, message) for message in messages)
    return [batch_of(queue_key(namespace, name), own) for name, own in by_queue.items()]


def document(
    namespace: str, messages: Sequence[Message], writes: Sequence[Write] = (), identity: str | None = None
) -> str:
    """The argument for `bullwork.store`, which stores all of it or nothing."""
    changes = [change_of(shared_prefix(namespace), write) for write in writes]
    return to_json(_Document(batches_of(namespace, messages), changes, identity)).decode()


def _traits_of(queue: QueueKey, message: Message) -> _Traits:
    options = message.options
    return _Traits(
        message.eta,
        options.priority,
        options.lifo,
        options.expires_at,
        options.follow_up is not None,
        None if options.line is None else queue.line(options.line),
        queue.prefixed(options.dedupe_key),
        message.enqueued_at + options.dedupe_window if options.dedupe_window else None,
        options.debounce_max,
        likeness(message.task, options) if options.debounce else None,
        queue.prefixed(options.fair_key),
        queue.prefixed(options.order_key),
    )
