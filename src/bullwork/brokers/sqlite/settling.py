"""Storing the outcomes of deliveries, with their effects. Everything here runs inside a write transaction."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from sqlite3 import Connection

from bullwork.brokers.contracts import Exchange
from bullwork.brokers.slicing import grouped
from bullwork.brokers.sql.rows import Ending, stored_history
from bullwork.brokers.sqlite import histories, lines, rows
from bullwork.brokers.sqlite.ledger import SqliteLedger
from bullwork.brokers.sqlite.retention import Retention
from bullwork.model.effects import Effects
from bullwork.model.message import State
from bullwork.model.transitions import Delay, Finish, Hold, Outcome, Requeue, is_plain_success

_SUCCEED = "UPDATE bullwork_jobs AS job SET state = 'success', rank = ?1, position = ?2, revoked = 0"
_IS_OWNED = "token = ?4 AND +state = 'started'"
_STORE_SUCCESS = f"{_SUCCEED}, value = ?5 WHERE queue = ?3 AND id = ?6 AND {_IS_OWNED}"
# This ends many jobs at two thirds of the cost of a statement for each. Their results come joined in one blob (?5). A
# JSON object (?6) maps each job's id to a number, whose upper 32 bits are the start of its result and whose lower 32
# are the length. Given a plain join in place of the subquery, SQLite would scan the whole queue.
_STORE_SUCCESSES = f"""
    {_SUCCEED}, value = substr(?5, span.value >> 32, span.value & 0xFFFFFFFF) FROM json_each(?6) AS span
    WHERE job.key = (SELECT named.key FROM bullwork_jobs AS named WHERE named.queue = ?3 AND named.id = span.key)
    AND {_IS_OWNED}
"""
# Results that are larger than this on average cost more to join and cut apart than that saves.
_LARGEST_JOINED = 4000


class Settler:
    def __init__(self, queues: rows.Queues, retention: Retention, ledger: SqliteLedger) -> None:
        self._queues = queues
        self._retention = retention
        self._ledger = ledger

    def settle(self, db: Connection, outcomes: Sequence[Outcome], now: float) -> Exchange:
        """Stores the outcomes. The caller adds the deliveries to the result."""
        refused: list[Outcome] = []
        revoked: list[Outcome] = []
        owed: list[Finish] = []
        for name, own in grouped((each.message.queue, each) for each in outcomes).items():
            queue = self._queues.find(db, name)
            # By their jobs' keys, so that an outcome that comes twice counts once.
            waiting: dict[int, Outcome] = {}
            order_keys = _order_keys(db, queue, own)
            for outcome in self._store_plain_successes(db, queue, own, now):
                sql = "SELECT key, state, token, revoked FROM bullwork_jobs WHERE queue = ? AND id = ?"
                found = db.execute(sql, (queue, outcome.message.id)).fetchone()
                key, state, token, has_revoke = found or (0, None, None, 0)
                if token != outcome.message.token:
                    refused.append(outcome)
                elif isinstance(outcome, Finish):
                    # In any other state, this is a repeat of an outcome that is stored.
                    if state == State.STARTED:
                        self._finish(db, queue, key, outcome, now)
                    sql = "SELECT 1 FROM bullwork_follow_ups WHERE job = ?"
                    if outcome.effects is not None and db.execute(sql, (key,)).fetchall():
                        owed.append(outcome)
                elif state == State.STARTED and has_revoke == 1:
                    revoked.append(outcome)
                elif state == State.STARTED:
                    waiting[key] = outcome
            if waiting:
                _put_back(db, queue, waiting, now)
            if order_keys:
                rows.unblock(db, queue, order_keys)
        return Exchange([], refused, revoked=revoked, owed=owed)

    def _store_plain_successes(self, db: Connection, queue: int, outcomes: list[Outcome], now: float) -> list[Outcome]:
        """Returns the outcomes that are still to be looked at one by one."""
        plain = [outcome for outcome in outcomes if is_plain_success(outcome)]
        claims = grouped((each.message.token, each) for each in plain).values()
        stored = sum(_store_successes(db, queue, claim, self._retention.rank, now) for claim in claims)
        rows.count_successes(db, queue, stored)
        if stored == len(outcomes):
            return []
        return outcomes if stored < len(plain) else [outcome for outcome in outcomes if not is_plain_success(outcome)]

    def _finish(self, db: Connection, queue: int, key: int, outcome: Finish, now: float) -> None:
        options, has_succeeded = outcome.message.options, outcome.state is State.SUCCESS
        _store_attempt(db, key, outcome, outcome.value if has_succeeded else None)
        ending = Ending(outcome.error, outcome.reason, outcome.dead_letter)
        is_followed_up = outcome.effects is not None and self.apply_effects(db, outcome.effects, now)
        rank = self._retention.rank
        rows.finish(db, queue, key, outcome.message, outcome.state, ending, now, rank, is_followed_up=is_followed_up)
        if has_succeeded and options.discard and options.follow_up is None:
            db.execute("DELETE FROM bullwork_jobs WHERE key = ?", (key,))

    def apply_effects(self, db: Connection, effects: Effects, now: float) -> bool:
        """Returns False, and changes nothing, if one of their conditions fails."""
        if effects.unless_last is not None:
            group, complete_at = effects.unless_last
            if self._ledger.find(db, group, now)[1] + 1 >= complete_at:
                return False
        if not all(self._ledger.is_as_expected(db, write, now) for write in effects.writes):
            return False
        for write in effects.writes:
            if write.changes or write.ttl is not None:
                self._ledger.apply(db, write, now)
        for _, jobs in itertools.groupby(effects.jobs, key=lambda job: job.queue):
            self._queues.enqueue(db, list(jobs), now)
        return True


def _store_successes(db: Connection, queue: int, outcomes: list[Finish], rank: int, now: float) -> int:
    """The outcomes all have one token. Returns how many of them were stored."""
    shared, values = (rank, now, queue, outcomes[0].message.token), [each.value for each in outcomes]
    if sum(map(len, values)) > _LARGEST_JOINED * len(values):
        return db.executemany(_STORE_SUCCESS, [(*shared, each.value, each.message.id) for each in outcomes]).rowcount
    starts = itertools.accumulate(map(len, values), initial=1)
    spans = {each.message.id: start << 32 | len(each.value) for each, start in zip(outcomes, starts, strict=False)}
    return db.execute(_STORE_SUCCESSES, (*shared, b"".join(values), rows.as_json(spans))).rowcount


def _order_keys(db: Connection, queue: int, outcomes: list[Outcome]) -> list[str | None]:
    """The jobs' order keys as they are stored, since a deploy may have changed one after its job was claimed."""
    if not (ids := [each.message.id for each in outcomes if each.message.options.order_key is not None]):
        return []
    sql = (
        "SELECT order_key FROM json_each(?) AS given CROSS JOIN bullwork_jobs AS job "
        "ON queue = ? AND job.id = given.value"
    )
    return [key for (key,) in db.execute(sql, (rows.as_json(ids), queue))]


def _put_back(db: Connection, queue: int, outcomes: dict[int, Outcome], now: float) -> None:
    """Stores the outcomes after which a job waits again. They are given by their jobs' keys."""
    for key, outcome in outcomes.items():
        _store_attempt(db, key, outcome, None)
        if isinstance(outcome, Delay) and outcome.seen is not None and histories.length(db, key) > outcome.seen:
            # Its history grew while it ran, so what it would wait for may have come already.
            outcomes[key] = Requeue(outcome.message)
        elif isinstance(outcome, Delay):
            sql = "UPDATE bullwork_jobs SET state = ?1, position = ?2, eta = ?2 WHERE key = ?3"
            db.execute(sql, (outcome.state.value, now + outcome.delay, key))
    for front in (True, False):
        keys = [key for key, each in outcomes.items() if isinstance(each, Requeue) and each.front == front]
        rows.make_pending(db, queue, keys, front=front)
    lines.hold(db, queue, [(key, each) for key, each in outcomes.items() if isinstance(each, Hold)], now)


def _store_attempt(db: Connection, key: int, outcome: Outcome, value: bytes | None) -> None:
    message = outcome.message
    db.execute(
        "UPDATE bullwork_jobs SET retries = ?, requeues = ?, history = ?, value = ?, wait = ? WHERE key = ?",
        (message.retries, message.requeues, stored_history(message), value,
         message.wait, key),
    )  # fmt: skip
