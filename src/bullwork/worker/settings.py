"""A worker's options, checked."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption
from bullwork.support import checks
from bullwork.support.checks import Duration

MAX_CONCURRENCY = 100_000


class WorkerKeywords(TypedDict, total=False):
    queues: str | Sequence[str] | None
    concurrency: int
    reserve_timeout: Duration
    id: str | None
    heartbeat_interval: Duration
    dead_letter_queue: str | None
    max_requeues: int
    max_redeliveries: int
    unknown_task_backoff: Duration
    visibility_timeout: Duration | None
    burst: bool
    bull_limiter: Mapping[str, object] | None


@dataclass(frozen=True)
class Settings:
    queues: tuple[str, ...]
    id: str
    visibility_timeout: float
    concurrency: int = 1
    reserve_timeout: float = 5.0
    heartbeat_interval: float = 10.0
    dead_letter_queue: str | None = checks.DEAD_LETTER_QUEUE
    max_requeues: int = 10
    max_redeliveries: int = 5
    unknown_task_backoff: float = 1.0
    burst: bool = False
    #: The keywords that have no field here. The worker passes them to its broker unread.
    broker_options: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def checked(cls, app: Runtime, given: Mapping[str, Any]) -> Settings:
        checks.keywords("Worker()", given, WorkerKeywords.__annotations__)
        values: dict[str, Any] = {
            "queues": app.default_queue,
            "id": f"{socket.gethostname()}:{os.getpid()}",
            "visibility_timeout": app.visibility_timeout,
        }
        values |= {key: value for key, value in given.items() if value is not None or key == "dead_letter_queue"}
        foreign = {key: values.pop(key) for key in values.keys() - {each.name for each in fields(cls)}}
        settings = cls(**{key: _check(key, value) for key, value in values.items()}, broker_options=foreign)
        if settings.dead_letter_queue in settings.queues:
            raise InvalidOption(
                f"{settings.dead_letter_queue!r} is this worker's dead-letter queue, which no worker consumes. "
                "To run its jobs again, use app.replay_dead_letters()."
            )
        return settings

    @property
    def renewal_interval(self) -> float:
        return max(self.visibility_timeout / 3, 0.05)

    @property
    def recovery_interval(self) -> float:
        return min(max(self.visibility_timeout / 6, 0.05), 2.0)


def _check(key: str, value: Any) -> Any:
    match key:
        case "queues":
            names = [name for name in value.split(",") if name.strip()] if isinstance(value, str) else value
            if not isinstance(names, Iterable) or (isinstance(names, set | frozenset) and len(names) > 1):
                raise InvalidOption(f"queues must be a list of names, the most urgent first, not {value!r}.")
            if not (queues := tuple(dict.fromkeys(map(checks.queue_name, names)))):
                raise InvalidOption("queues must name at least one queue.")
            return queues
        case "concurrency":
            return checks.count(key, value, least=1, most=MAX_CONCURRENCY)
        case "max_requeues" | "max_redeliveries":
            return checks.count(key, value)
        case "id" | "dead_letter_queue":
            return None if value is None else checks.name(key, value)
        case "burst":
            return checks.flag(key, value)
        case _:
            return checks.seconds(key, value, positive=key != "unknown_task_backoff")
