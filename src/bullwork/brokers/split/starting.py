"""Applies the messages that reach a worker to the store's entries, which starts or holds their jobs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from bullwork.brokers.contracts import Write
from bullwork.brokers.split import debounce
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import read_history
from bullwork.brokers.split.lines import keys_of
from bullwork.brokers.split.stamps import is_outdated, load_jobs_of, stamp_of
from bullwork.brokers.split.transaction import encode
from bullwork.model.message import FINAL_STATES, WAITING_STATES, Message, State, Turn


async def start_jobs(token: str, lease: float, messages: Sequence[Message], change: Change) -> dict[str, Message]:
    """Returns, by id, the messages whose jobs the token now owns."""
    await join_lines(messages, change)
    # A message leaves out its history if it would be too large with it.
    histories = [f"h:{message.id}" for message in messages if message.retries and not message.history]
    await change.fetch([*histories, *keys_of([entry.line for entry in change.entries.values()])])
    started: dict[str, Message] = {}
    for message in messages:
        id, entry, (store, generation) = message.id, change.entries.get(message.id), stamp_of(message)
        if entry is not None and entry.enqueued_at < message.enqueued_at and id not in started:
            # The id has passed to a newer job. If this store let that happen, the older one had ended.
            await change.load_tombstones([message])
            if entry.state in FINAL_STATES or (store == change.store and not change.has_deleted(message)):
                await change.delete([id])
                entry = None
        if is_outdated(change, message):
            continue
        if store == change.store and (entry is None or generation > entry.generation):
            change.resend_all(message)
        if entry is None:
            # Its producer uses another store or none, or this store has lost the job. It must run all the same.
            entry = change.add(message, State.PENDING, generation)
            await change.join_orders([id])
        if entry.enqueued_at != message.enqueued_at or id in started or entry.blocked:
            continue
        if entry.state in WAITING_STATES:
            change.move(id, State.STARTED)
            entry.token, entry.started_at, entry.generation = token, change.now, generation
        if entry.token == token:
            started[id] = message
    if debounced := [message for message in started.values() if message.options.debounce]:
        await debounce.bring_up_to_date(change, debounced)
    if started:
        ends = dict.fromkeys(started, change.now + lease)
        change.indexes.append(Write(change.groups.leases, {token: encode(ends)}))
    return started


async def join_lines(messages: Sequence[Message], change: Change) -> None:
    """Loads the messages' jobs, and deals with those that belong in a line.

    A new job is held if its line already has jobs, and a job that is still held gets a new spare message. Either makes
    the present message outdated. But if a held job has expired, its spare message starts it, so that a worker ends it.
    """
    await load_jobs_of(change, messages, keys_of([message.options.line for message in messages]))
    for message in messages:
        entry, line = change.entries.get(message.id), message.options.line
        if entry is None or not (line or entry.line) or entry.state not in WAITING_STATES or message.options.fault:
            continue
        if entry.blocked or (entry.enqueued_at, entry.generation) != (message.enqueued_at, stamp_of(message)[1]):
            continue
        if entry.is_held and (message.options.expires_at or math.inf) <= change.now:
            entry.eta = change.now
        elif entry.is_held:
            change.renew_spare(message.id)
        elif line and entry.line is None and entry.started_at is None and change.line(line).size:
            change.hold(message.id, line)


def deliveries_of(change: Change, token: str, messages: Iterable[Message]) -> list[Message]:
    deliveries = []
    for message in messages:
        entry = change.entries[message.id]
        if message.options.order_key != entry.order_key:
            message.options = replace(message.options, order_key=entry.order_key)  # It was rekeyed on its way.
        turn = None if entry.line is None else Turn(entry.line, entry.place, not change.line(entry.line).size)
        history = message.history or (read_history(change.read.get(f"h:{message.id}")) if entry.retries else ())
        deliveries.append(
            Message(
                message.id, message.task, message.queue, message.data, message.enqueued_at, message.options, token,
                entry.eta, entry.retries, entry.redeliveries, entry.requeues, history, entry.revoked, turn,
                wait=entry.wait,
            )
        )  # fmt: skip
    return deliveries
