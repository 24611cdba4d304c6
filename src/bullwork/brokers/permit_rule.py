"""The rule of `contracts.permits`, for stores that keep a limit as one value and change it under a lock."""

from __future__ import annotations

import msgspec

from bullwork.brokers.contracts.permits import RATE_STEPS, Answer, Change, Request, Return, Rule

_UNLIMITED = 2**31 - 1


class _Permit(msgspec.Struct, array_like=True, gc=False):
    token: str
    lapses_at: float
    #: When its start was counted, if it was.
    started_at: float | None = None


class _Step(msgspec.Struct, array_like=True, gc=False):
    latest_start: float
    count: int


class _Limit(msgspec.Struct, omit_defaults=True):
    #: By job.
    permits: dict[str, _Permit] = {}
    #: Oldest first.
    steps: list[_Step] = []
    #: The period of the latest rule that had a rate. It is stored so that a worker whose code has no rate does not
    #: erase the starts.
    period: float = 0.0
    waiting: list[str] = []


_decode = msgspec.json.Decoder(_Limit).decode


def apply(stored: bytes | None, change: Change, lease: float, now: float) -> tuple[Answer, bytes, float]:
    """Returns the answer, the limit's new value, and the time from which that value need not be kept."""
    limit, rule = _decode(stored) if stored else _Limit(), change.rule
    if rule.starts:
        limit.period = rule.period
    limit.permits = {job: permit for job, permit in limit.permits.items() if permit.lapses_at > now}
    limit.steps = [step for step in limit.steps if step.count and step.latest_start + limit.period > now]
    for returned in change.returns:
        _take_back(limit, returned, now)
    granted = [_grant(limit, rule, request, lease, now) for request in change.requests]
    room = max(min(_free_permits(limit, rule), _free_starts(limit, rule)), 0)
    answer = Answer(granted, room, 0.0 if room else _next_room(limit, rule, now) - now, limit.waiting)

    ends = [permit.lapses_at for permit in limit.permits.values()]
    ends += [step.latest_start + limit.period for step in limit.steps[-1:]]
    # A limit with waiting lines is kept for a lease longer, since the jobs that they let out may take that long.
    return answer, msgspec.json.encode(limit), max(ends, default=now) + (lease if limit.waiting else 0)


def renew_all(stored: bytes, holder: str, lease: float, now: float) -> bytes:
    limit = _decode(stored)
    for permit in limit.permits.values():
        if permit.token.startswith(f"{holder}:") and permit.lapses_at > now:
            permit.lapses_at = max(permit.lapses_at, now + lease)
    return msgspec.json.encode(limit)


def _take_back(limit: _Limit, returned: Return, now: float) -> None:
    permit = limit.permits.get(returned.job)
    if permit is None or permit.token != returned.token:
        return
    del limit.permits[returned.job]
    if returned.is_unused and permit.started_at is not None and permit.started_at + limit.period > now:
        for step in limit.steps:
            if step.latest_start >= permit.started_at:
                step.count = max(step.count - 1, 0)
                break


def _grant(limit: _Limit, rule: Rule, request: Request, lease: float, now: float) -> bool:
    permit = limit.permits.get(request.job)
    if permit is not None and permit.token == request.token:
        permit.lapses_at = now + lease
    elif request.is_running:
        limit.permits.setdefault(request.job, _Permit(request.token, now + lease))
    else:
        is_next = request.has_turn or request.line not in limit.waiting
        has_permit = permit is not None or (is_next and _free_permits(limit, rule) > 0)
        if not has_permit or _free_starts(limit, rule) <= 0:
            if request.line not in limit.waiting:
                limit.waiting.append(request.line)
            return False
        started_at = _count_start(limit, now) if rule.starts else None
        limit.permits[request.job] = _Permit(request.token, now + lease, started_at)
    if request.is_last and request.line in limit.waiting:
        limit.waiting.remove(request.line)
    elif request.has_turn and not request.is_last and request.line not in limit.waiting:
        limit.waiting.append(request.line)  # The limit may have been deleted while its line still held jobs.
    return True


def _count_start(limit: _Limit, now: float) -> float:
    """Returns the time under which the start is counted. That is later than `now` if the clock was set back."""
    step_length = limit.period / RATE_STEPS
    if not limit.steps or now // step_length > limit.steps[-1].latest_start // step_length:
        limit.steps.append(_Step(now, 0))
    step = limit.steps[-1]
    step.latest_start, step.count = max(step.latest_start, now), step.count + 1
    return step.latest_start


def _free_permits(limit: _Limit, rule: Rule) -> int:
    """Like `_free_starts`, this is negative while more are in use than the rule allows, as after lowering a limit."""
    return rule.concurrency - len(limit.permits) if rule.concurrency else _UNLIMITED


def _free_starts(limit: _Limit, rule: Rule) -> int:
    return rule.starts - sum(step.count for step in limit.steps) if rule.starts else _UNLIMITED


def _next_room(limit: _Limit, rule: Rule, now: float) -> float:
    """When enough permits will have lapsed, and enough starts have left the period."""
    when = now
    if (free := _free_permits(limit, rule)) <= 0:
        when = sorted(permit.lapses_at for permit in limit.permits.values())[-free]
    free = _free_starts(limit, rule)
    for step in limit.steps:
        if free > 0:
            break
        free, when = free + step.count, max(when, step.latest_start + limit.period)
    return when
