"""A batch of outcomes as the input of exchange.lua, and what the script notes about them."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Exchange
from bullwork.brokers.redis.bull import layout
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import text
from bullwork.brokers.redis.effects import PackedEffects
from bullwork.model.message import State
from bullwork.model.transitions import Finish, Hold, Outcome


class Batch:
    """An ending's effects are included only if all their new jobs are for `registered` queues."""

    def __init__(
        self, client: Client, bases: Mapping[str, str], registered: Container[str], outcomes: Sequence[Outcome]
    ) -> None:
        self._bases = bases
        self._outcomes = outcomes
        #: Endings whose effects the script is not given.
        self.left_out: list[Finish] = []
        self.effects = PackedEffects(client, registered)
        self.others: list[dict[str, Any]] = []
        by_queue: dict[str, tuple[str, list[str], list[str], list[str], list[object]]] = {}
        held: dict[str, tuple[str, list[str], list[str], list[str], list[object]]] = {}
        success = State.SUCCESS
        for outcome in outcomes:
            message = outcome.message
            options = message.options
            if outcome.state is success and not (options.native or options.discard or options.dedupe_key):
                if (queue := message.queue) not in by_queue:
                    by_queue[queue] = (bases[queue], [], [], [], [])
                _, ids, tokens, values, follow_ups = by_queue[queue]
                ids.append(message.id)
                tokens.append(message.token)
                values.append(outcome.value.decode())  # type: ignore[union-attr]
                follow_ups.append(options.follow_up is not None and (self._add_effects(outcome) or True))  # type: ignore[arg-type]
            elif isinstance(outcome, Hold):
                if (queue := message.queue) not in held:
                    held[queue] = (bases[queue], [], [], [], [])
                _, ids, tokens, names, terms = held[queue]
                ids.append(message.id)
                tokens.append(message.token)
                names.append(layout.line_name(outcome.line))
                terms.append(layout.hold_terms(outcome))
            else:
                self.others.append(packed := layout.other_outcome(bases[message.queue], outcome))
                if isinstance(outcome, Finish):
                    packed["effects"] = self._add_effects(outcome)
        self.successes, self.holds = list(by_queue.values()), list(held.values())

    def read_notes(self, notes: list[list[Any]], result: Exchange) -> None:
        queues = {base: queue for queue, base in self._bases.items()}
        rules: dict[tuple[str, str], str] = {}
        named: dict[tuple[str, ...], bytes] = {}
        for kind, base, *rest in notes:
            if kind == b"groups":
                for group, stored in zip(rest[0][::2], rest[0][1::2], strict=True):
                    if b" " in stored:
                        rules[queues[text(base)], text(group)] = text(stored.partition(b" ")[2])
            else:
                named[queues[text(base)], *map(text, rest)] = kind
        result.rules = rules
        if named or self.left_out:
            by_kind: dict[bytes | None, list[Any]] = {b"refused": [], b"revoked": [], b"owed": [], None: []}
            left_out = set(map(id, self.left_out))
            for outcome in self._outcomes:
                message, usual = outcome.message, b"owed" if id(outcome) in left_out else None
                by_kind[named.get((message.queue, message.id, message.token), usual)].append(outcome)
            result.refused, result.revoked = by_kind[b"refused"], by_kind[b"revoked"]
            result.owed = [each for each in by_kind[b"owed"] if isinstance(each, Finish) and each.effects is not None]

    def _add_effects(self, outcome: Finish) -> int | None:
        if outcome.effects is None:
            return None
        if (start := self.effects.add(outcome.effects)) is None:
            self.left_out.append(outcome)
        return start


def size(outcome: Outcome) -> int:
    """In bytes. Each job that the outcome adds has a minimum size, so that one call adds about a batch at most."""
    total = len(outcome.error.message) + len(outcome.error.traceback) if outcome.error else 0
    for attempt in outcome.message.history:
        total += len(attempt.error.message) + len(attempt.error.traceback)
    if isinstance(outcome, Finish):
        total += len(outcome.value)
        if effects := outcome.effects:
            for job in effects.jobs:
                total += max(len(job.data), MAX_BATCH_BYTES // MAX_BATCH)
            for write in effects.writes:
                for value in write.changes.values():
                    total += len(value or b"")
    return total
