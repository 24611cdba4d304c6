"""Outcomes, in the form that functions/settling.sql takes."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import Exchange
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.enqueuing import Batch, batches_of
from bullwork.brokers.postgres.ledger import Change, change_of
from bullwork.brokers.postgres.names import QueueKey
from bullwork.brokers.postgres.statements import call_of
from bullwork.brokers.sql.rows import Ending, stored_history
from bullwork.model.effects import Effects
from bullwork.model.message import State
from bullwork.model.transitions import Delay, Finish, Hold, Outcome

#: Fewer successes with effects than this cost less if they are stored one by one.
_FEWEST_TOGETHER = 3


class _Effects(msgspec.Struct, omit_defaults=True):
    writes: list[Change]
    batches: list[Batch]
    join: str | None = None
    complete_at: int | None = None


class _Hold(msgspec.Struct, omit_defaults=True):
    name: str
    group: str
    rule: str
    spacing: float
    delay: float | None = None
    old_place: int | None = None


class _Outcome(msgspec.Struct, omit_defaults=True):
    key: str
    token: str
    retries: int
    requeues: int
    state: State
    history: bytes | None = None
    wait: str | None = None
    ending: bytes | None = None
    value: bytes | None = None
    is_dead_letter: bool = False
    is_discarded: bool = False
    effects: _Effects | None = None
    #: It is a success that may be stored together with the others that have this mark.
    is_independent: bool = False
    delay: float | None = None
    seen: int | None = None
    at_front: bool = False
    hold: _Hold | None = None


class _Reply(msgspec.Struct):
    #: The keys of the plain successes whose deliveries had lost their jobs.
    unowned: list[str]
    #: These three hold indexes into the list of the other outcomes.
    refused: list[int] = []
    revoked: list[int] = []
    owed: list[int] = []


_read_reply = msgspec.json.Decoder(_Reply).decode


class Settlement:
    """One call of `bullwork.settle`.

    It lists plain successes apart from other outcomes, since one statement stores them.
    """

    def __init__(self, client: Client, outcomes: Sequence[Outcome], kept: int) -> None:
        self._client = client
        self._plain: dict[str, Outcome] = {}
        self._others: list[Outcome] = []
        tokens: dict[str, str] = {}
        results: dict[str, bytes | None] = {}
        others: list[_Outcome] = []
        queue = client.queue(outcomes[0].message.queue)
        for outcome in outcomes:
            message, options = outcome.message, outcome.message.options
            if message.queue != queue.name:
                queue = client.queue(message.queue)
            key = queue.prefix + message.id
            is_plain = outcome.state is State.SUCCESS and options.dedupe_key is None and options.follow_up is None
            if is_plain and type(outcome) is Finish and key not in tokens:
                self._plain[key], tokens[key] = outcome, message.token
                results[key] = None if options.discard else outcome.value
            else:
                self._others.append(outcome)
                others.append(self._encoded(queue, key, outcome))
        writes = [write for each in others if each.effects for write in each.effects.writes]
        _mark_independent(self._others, others)
        self.statement = call_of("settle", tokens, results, others, writes, kept)
        self.locks_lines = any(each.hold for each in others)

    def exchange(self, answer: str) -> Exchange:
        """Reads the call's reply. The caller adds the deliveries."""
        reply, others = _read_reply(answer), self._others
        return Exchange(
            [],
            [self._plain[key] for key in reply.unowned] + [others[index] for index in reply.refused],
            revoked=[others[index] for index in reply.revoked],
            owed=[outcome for index in reply.owed if isinstance(outcome := others[index], Finish)],
        )

    def _encoded(self, queue: QueueKey, key: str, outcome: Outcome) -> _Outcome:
        message = outcome.message
        encoded = _Outcome(
            key, message.token, message.retries, message.requeues, outcome.state, stored_history(message), message.wait
        )
        if isinstance(outcome, Finish):
            encoded.ending = msgspec.json.encode(Ending(outcome.error, outcome.reason, outcome.dead_letter))
            encoded.is_dead_letter = outcome.dead_letter is not None
            encoded.effects = None if outcome.effects is None else self._encoded_effects(outcome.effects)
            if outcome.state is State.SUCCESS:
                encoded.value = outcome.value
                encoded.is_discarded = message.options.discard and message.options.follow_up is None
        elif isinstance(outcome, Delay):
            encoded.delay, encoded.seen = outcome.delay, outcome.seen
        elif isinstance(outcome, Hold):
            name, group = queue.line(outcome.line), queue.line_group(outcome.line.group)
            encoded.hold = _Hold(name, group, outcome.rule, outcome.spacing, outcome.delay, outcome.old_place)
        else:
            encoded.state, encoded.at_front = State.PENDING, outcome.front
        return encoded

    def _encoded_effects(self, effects: Effects) -> _Effects:
        prefix = self._client.prefix
        writes = [change_of(prefix, write) for write in effects.writes]
        encoded = _Effects(writes, batches_of(self._client.namespace, effects.jobs))
        if effects.unless_last is not None:
            encoded.join, encoded.complete_at = prefix + effects.unless_last[0], effects.unless_last[1]
        return encoded


def _mark_independent(outcomes: Sequence[Outcome], encoded: Sequence[_Outcome]) -> None:
    """Marks the successes that have effects, if the order in which all the effects are applied makes no difference."""
    successes: list[_Outcome] = []
    all_effects: list[Effects] = []
    for outcome, each in zip(outcomes, encoded, strict=True):
        if type(outcome) is Finish and (effects := outcome.effects) is not None:
            options = outcome.message.options
            if outcome.state is State.SUCCESS and options.follow_up is not None and options.dedupe_key is None:
                successes.append(each)
                all_effects.append(effects)
            elif effects.writes:
                return
    are_distinct = len({each.key for each in encoded}) == len(encoded)
    if len(successes) >= _FEWEST_TOGETHER and are_distinct and _are_independent(all_effects):
        for each in successes:
            each.is_independent = True


def _are_independent(all_effects: Sequence[Effects]) -> bool:
    """Whether none of them changes a key that another changes or expects, or the size that another's join counts on."""
    joins = {effects.unless_last[0] for effects in all_effects if effects.unless_last}
    changed_by: dict[tuple[str, str], int] = {}
    for index, effects in enumerate(all_effects):
        own_join = effects.unless_last and effects.unless_last[0]
        for write in effects.writes:
            for key in write.changes:
                if (write.group, key) in changed_by or (write.group in joins and write.group != own_join):
                    return False
                changed_by[write.group, key] = index
    return all(
        changed_by.get((write.group, key), index) == index
        for index, effects in enumerate(all_effects)
        for write in effects.writes
        for key in write.expect
    )
