"""Applies the outcomes of deliveries to the store's entries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import Ending
from bullwork.brokers.split.lines import keys_of, place_key
from bullwork.brokers.split.stamps import load_jobs_of
from bullwork.brokers.split.transaction import encode
from bullwork.model.message import FINAL_STATES, WAITING_STATES, Message, State
from bullwork.model.transitions import FOREVER, Delay, Finish, Hold, Outcome, Requeue


class Unstored(NamedTuple):
    """The outcomes that were not stored. The fields mean the same as in `Exchange`."""

    refused: list[Outcome]
    revoked: list[Outcome]


async def store_outcomes(outcomes: Sequence[Outcome], change: Change) -> Unstored:
    holds = [outcome for outcome in outcomes if isinstance(outcome, Hold)]
    places = [place_key(hold.line, place) for hold in holds if (place := hold.old_place) is not None]
    await load_jobs_of(change, [each.message for each in outcomes], [*keys_of([hold.line for hold in holds]), *places])
    unstored = Unstored([], [])
    for outcome in outcomes:
        message, state = outcome.message, outcome.state
        id, entry = message.id, change.entries.get(message.id)
        if is_claim_lost(change, message):
            if entry is None:
                entry = change.add(message, State.STARTED)
                await change.join_orders([id])
            else:
                change.move(id, State.STARTED)
            entry.token = message.token
            change.resend_all(message)
        if entry is None or entry.token != message.token:
            unstored.refused.append(outcome)
            continue
        if entry.state is not State.STARTED:
            continue
        if entry.revoked and state not in FINAL_STATES:
            unstored.revoked.append(outcome)
            continue
        entry.retries, entry.requeues, entry.wait = message.retries, message.requeues, message.wait
        if message.history:
            change.changes[f"h:{id}"] = encode(message.history)
        match outcome:
            case Finish(state=State.SUCCESS):
                change.finish(id, state, outcome.value)
            case Finish():
                ending = Ending(outcome.error, outcome.reason, outcome.dead_letter)
                change.finish(id, state, encode(ending), dead=outcome.dead_letter is not None)
            case Delay(seen=int(seen)) if entry.history_length > seen:
                change.move_and_resend(id)
            case Delay(seen=int()) if outcome.delay >= FOREVER:
                # It gets no message, which would stay in the transport long after the job was woken.
                entry = change.move(id, state)
                entry.generation, entry.eta = entry.generation + 1, None
            case Delay():
                change.move_and_resend(id, state).eta = change.now + outcome.delay
            case Hold(line=line):
                change.hold(id, line, outcome.old_place)
                change.line(line).set_rule(outcome.rule, outcome.spacing)
                if outcome.delay is not None:
                    change.line(line).set_deadline(outcome.delay)
            case Requeue():
                change.move_and_resend(id)
    return unstored


def owed(outcomes: Sequence[Outcome], refused: Sequence[Outcome]) -> list[Finish]:
    """A broker and a separate store cannot commit in one step, so no ending is stored with its effects."""
    lost = {id(outcome) for outcome in refused}
    return [each for each in outcomes if isinstance(each, Finish) and each.effects is not None and id(each) not in lost]


def is_claim_lost(change: Change, message: Message) -> bool:
    """Whether the store has lost this running job, or has gone back to before the job was first claimed.

    It is False if the job was blocked at that time, because it must then run again after the jobs ahead of it.
    """
    if (entry := change.entries.get(message.id)) is None:
        return not change.has_deleted(message)
    is_untouched = entry.generation == 1 and entry.state in WAITING_STATES and not entry.blocked
    return is_untouched and entry.enqueued_at == message.enqueued_at


async def discard(ids: Sequence[str], change: Change) -> None:
    await change.load(ids)
    done = [id for id, entry in change.entries.items() if entry.state is State.SUCCESS and not entry.has_follow_up]
    await change.delete([id for id in done if not change.entries[id].holds_key(change.now)])
