"""Users' `on_success`, `on_failure` and `on_retry`."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias, TypeVar

import msgspec

from bullwork.errors import InvalidOption
from bullwork.model.message import ErrorInfo, Message, Reason, State
from bullwork.model.plain import plain
from bullwork.worker.contracts import Observer
from bullwork.worker.executors.frames import BACKLOG_WITH_LOCALS
from bullwork.worker.executors.job_context import own_decimal_context
from bullwork.worker.frameworks import framework_in_use
from bullwork.worker.pump import Pump
from bullwork.worker.run import Run

log = logging.getLogger("bullwork.worker")


class HookMessage(msgspec.Struct, frozen=True):
    """The job that a hook is told about."""

    id: str
    task: str
    queue: str
    data: Any
    retries: int


class HookResult(msgspec.Struct, frozen=True):
    """How an attempt ended, as a hook is told."""

    state: State
    value: Any = None
    error: ErrorInfo | None = None
    #: The exception itself, if it was raised in this process.
    exception: BaseException | None = None


Hook: TypeAlias = Callable[[HookMessage, HookResult], object]
H = TypeVar("H", bound=Hook)

in_hook: ContextVar[bool] = ContextVar("bullwork.in_hook", default=False)

_NEVER_RAN = (Reason.UNKNOWN_TASK, Reason.TOO_MANY_REDELIVERIES)
_MOST_PENDING = 10_000


class HookList:
    """Call it with a function to add one, so it also works as a decorator."""

    def __init__(self) -> None:
        self.hooks: list[Hook] = []

    def __call__(self, hook: H) -> H:
        if not callable(hook):
            raise InvalidOption(f"A hook must be a function of (message, result), not {hook!r}.")
        self.hooks.append(hook)
        return hook


class HookPoint:
    """Lets `worker.on_success = hook` replace the hooks, and `@worker.on_success` add one."""

    def __init__(self, state: State) -> None:
        self._state = state

    def __get__(self, worker: Any, _: object = None) -> HookList:
        hooks: HookList = self if worker is None else worker.hooks[self._state]  # type: ignore[assignment]
        return hooks

    def __set__(self, worker: Any, hook: Hook | None) -> None:
        hooks = worker.hooks[self._state] = HookList()
        if hook is not None:
            hooks(hook)


class HookRunner(Observer):
    """Hooks run in tasks of their own, so a slow one holds no slot. Claims pause only for a very large backlog."""

    def __init__(self, hooks: dict[State, HookList], pump: Pump) -> None:
        self._hooks = hooks
        self._pump = pump
        self._pending: set[asyncio.Task[None]] = set()
        self._has_paused_claims = False

    def prepare(self) -> None:
        self._call = framework_in_use().call_hook

    def settled(self, runs: Sequence[Run]) -> None:
        for each in self._hooks.values():
            if each.hooks:
                return self._start_hooks(runs)

    def _start_hooks(self, runs: Sequence[Run]) -> None:
        keeps_locals = len(self._pending) < BACKLOG_WITH_LOCALS
        for state, each in self._hooks.items():
            for run in runs if each.hooks else ():
                if run.outcome and run.outcome.state is state and run.outcome.reason not in _NEVER_RAN:
                    value = run.value if state is State.SUCCESS else None
                    result = HookResult(state, value, run.outcome.error, run.exception)
                    task = asyncio.create_task(self._call_hooks(each.hooks, run.outcome.message, result))
                    self._pending.add(task)
                    task.add_done_callback(self._forget)
                    if keeps_locals and run.exception is not None:
                        run.retain()
                        task.add_done_callback(partial(_release, run))
        if len(self._pending) > _MOST_PENDING and not self._has_paused_claims:
            self._has_paused_claims = True
            self._pump.pause_claims()

    def is_busy(self) -> bool:
        return bool(self._pending)

    async def close(self) -> None:
        for task in self._pending:
            task.cancel()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._pending.discard(task)
        if self._has_paused_claims and len(self._pending) < _MOST_PENDING // 2:
            self._has_paused_claims = False
            self._pump.resume_claims()

    async def _call_hooks(self, hooks: Sequence[Hook], stored: Message, result: HookResult) -> None:
        in_hook.set(True)
        own_decimal_context()
        message = HookMessage(stored.id, stored.task, stored.queue, plain(stored.data), stored.retries)
        for hook in tuple(hooks):
            try:
                await self._call(partial(hook, message, result))
            except (Exception, SystemExit, asyncio.CancelledError):
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                log.exception("The hook %r raised for %s %s.", hook, stored.task, stored.id)


def _release(run: Run, _: object) -> None:
    run.release()
