"""Outcomes, in the form that functions/settling.sql takes."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import Exchange
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.enqueuing import Batch, batches_of
from bullwork.brokers.postgres.keys import QueueKey
from bullwork.brokers.postgres.ledger import Change, change_of
from bullwork.brokers.postgres.statements import call_of
from bullwork.brokers.sql.rows import Ending, stored_history
from bullwork.model.effects import Effects
from bullwork.model.message import State
from bullwork.model.transitions import Delay, Finish, Hold, Outcome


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
    delay: float | None = None
    seen: int | None = None
    at_front: bool = False
    hold: _Hold | None = None


class _Verdict(msgspec.Struct):
    #: The keys of the plain successes that were refused.
    unowned: list[str]
    #: Places in the list of the other outcomes.
    refused: list[int] = []
    revoked: list[int] = []
    owed: list[int] = []


_read_verdict = msgspec.json.Decoder(_Verdict).decode


class Settlement:
    """One call that stores outcomes. Plain successes go apart from the others, to be stored in one statement."""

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
        self.statement = call_of("settle", tokens, results, others, writes, kept)
        self.locks_lines = any(each.hold for each in others)

    def exchange(self, answer: str) -> Exchange:
        """The result has no deliveries yet."""
        verdict, others = _read_verdict(answer), self._others
        return Exchange(
            [],
            [self._plain[key] for key in verdict.unowned] + [others[index] for index in verdict.refused],
            revoked=[others[index] for index in verdict.revoked],
            owed=[outcome for index in verdict.owed if isinstance(outcome := others[index], Finish)],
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
