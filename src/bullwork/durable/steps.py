"""Functions whose result is stored with the job that calls them."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, overload

from bullwork.client.direct_call import call_directly
from bullwork.client.runtime import Runtime
from bullwork.durable import digests
from bullwork.durable.journal import RunJournal
from bullwork.errors import DurableError, InvalidOption, InvalidResult, StepFailed
from bullwork.model.context import running_job, running_step
from bullwork.model.definition import TaskDefinition
from bullwork.model.history import BACKOFF, FORMAT_VERSION, STEP, SUCCEEDED, Call, Entry, Event, wait_name
from bullwork.model.journal import Suspended
from bullwork.model.options import TaskOptions
from bullwork.model.retry import Backoff, Reject, Retry
from bullwork.serialization.interface import WrongCall
from bullwork.support import bridge, checks
from bullwork.support.wrapping import NonSuppressing
from bullwork.worker.observers.hooks import in_hook
from bullwork.worker.policy import describe, is_retryable, unwrapped

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")

# A backoff up to this long is waited out in the job's slot, which costs less than running the handler again.
_LONGEST_BACKOFF_IN_PLACE = 1.0
# How often a backoff in place looks whether the job has been revoked.
_LOOK_INTERVAL = 0.25


class StepKeywords(TypedDict, total=False):
    name: str | None
    retries: int
    retry_on: type[BaseException] | Sequence[type[BaseException]]
    backoff: Backoff | None


class Step(Generic[P, R]):
    """A function whose result is stored with the job that calls it. Outside a job, it is a plain function."""

    _key: str | None = None
    #: The instance, for a method.
    _bound: tuple[object, ...] = ()

    def __init__(self, app: Runtime, definition: TaskDefinition) -> None:
        functools.update_wrapper(self, definition.function, updated=())  # type: ignore[arg-type]
        self.app, self.definition, self.name = app, definition, definition.name

    def __repr__(self) -> str:
        return f"<Step {self.name}>"

    def using(self, *, key: checks.Key) -> Self:
        """Returns the same step for one call, which is identified by this key and not by the order of the calls."""
        return self._with(_key=checks.key("A step's key", key))

    def _bind(self, instance: object) -> Self:
        return self if instance is None or self._bound else self._with(_bound=(instance,))

    def _with(self, **changes: object) -> Self:
        step = object.__new__(type(self))
        vars(step).update(vars(self), **changes)
        return step

    def _begin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _StepCall | None:
        """Returns None if the step is to run as a plain function, which is outside a job or inside another step.

        Once the outer step is stored, later runs never reach the inner one, so storing that would be of no use.
        """
        if (job := running_job.get()) is None:
            self._refuse_a_handlers_thread()
            return None
        if running_step.get() is not None:
            return None
        parameters = self.definition.parameters
        try:
            digest = digests.of_arguments(self.definition, parameters.interface.bind(args, kwargs))
        except WrongCall as error:
            raise parameters.wrong_call(error) from None
        # The history belongs to the job, whose app may differ from this step's.
        journal = job.journal or vars(job).setdefault("journal", getattr(job.definition, "app", self.app).journal(job))
        assert isinstance(journal, RunJournal)
        return _StepCall(journal, self.definition, self._key, digest)

    def _refuse_a_handlers_thread(self) -> None:
        """A new thread inherits no context. As a plain function there, the step would run again on each resume."""
        is_main = threading.current_thread() is threading.main_thread()
        if self.app.step_settings.has_only_jobs and not (is_main or in_hook.get()):
            raise DurableError(
                f"Step {self.name} was called in a thread that does not know its job, so its result could not be "
                "stored. Use asyncio.to_thread, or pool.submit(contextvars.copy_context().run, function, ...). "
                "To call it as a plain function, call its __wrapped__."
            )


class SyncStep(Step[P, R]):
    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
    @overload
    def __get__(self: SyncStep[Concatenate[S, Q], R], instance: S, owner: type | None = None, /) -> SyncStep[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        return self._bind(instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        value: R
        given = self._bound + args
        if (call := self._begin(given, kwargs)) is None:
            value = call_directly(self.app, self.definition, given, kwargs)
            return value
        try:
            # The function runs between the blocking calls and not inside one, since it may start a loop of its own.
            while bridge.run_blocking(call.is_due()):
                with call:
                    call.value = self.definition.function(*given, **kwargs)
        finally:
            call.end()
        value = call.result()
        return value


class AsyncStep(Step[P, R]):
    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
    @overload
    def __get__(
        self: AsyncStep[Concatenate[S, Q], R], instance: S, owner: type | None = None, /
    ) -> AsyncStep[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        return self._bind(instance)

    # Frameworks look at how this is defined, to decide whether to await the call.
    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        value: R
        given = self._bound + args
        if (call := self._begin(given, kwargs)) is None:
            value = await call_directly(self.app, self.definition, given, kwargs)
            return value
        try:
            while await call.is_due():
                with call:
                    call.value = await self.definition.function(*given, **kwargs)
        finally:
            call.end()
        value = call.result()
        return value


def declare(app: Runtime, function: Callable[..., Any], options: Mapping[str, Any]) -> Step[..., Any]:
    checks.keywords("@app.step", options, StepKeywords.__annotations__)
    try:
        definition = TaskDefinition(function, TaskOptions.checked(options))
    except InvalidOption as error:
        raise InvalidOption(str(error).replace("@app.task", "@app.step")) from None
    if not definition.runs_on_loop:
        return SyncStep(app, definition)
    step: Step[..., Any] = AsyncStep(app, definition)
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(step)
    return step


class _StepCall:
    """One call of a step in a job. Each attempt is made inside `with` it, and `is_due` then stores how that went."""

    value: Any = None
    _call: Call | None = None
    _attempt: Entry | None = None
    _wrappers: ExitStack | None = None

    def __init__(self, journal: RunJournal, step: TaskDefinition, key: str | None, digest: int) -> None:
        self._journal, self._step, self._digest = journal, step, digest
        self._called = self._identity = journal.begin(STEP, step.name, key)

    def end(self) -> None:
        self._journal.end(self._called)

    @property
    def id(self) -> str:
        return self._journal.unique_id(self._identity)

    async def is_due(self) -> bool:
        """Whether the function must be called, now that any backoff is over."""
        journal = self._journal
        if self._attempt is None:
            if not journal.is_loaded:
                await journal.load()
            self._identity, call = journal.find(self._called, self._digest)
            self._call = call
        else:
            call = self._call = await journal.record(self._attempt)
            if call.outcome and journal.app.step_settings.resume_after_each and journal.is_recording:
                await journal.pause("", 0, lambda: False, is_step=True)
        if call is not None:
            if call.outcome is not None:
                return False
            if call.wait is not None:
                await self._back_off(call, call.wait.at, call.wait.until or 0)
        journal.check_may_start()
        return True

    async def _back_off(self, call: Call, since: float, until: float) -> None:
        journal, now = self._journal, self._journal.clock.estimate
        if until - since > _LONGEST_BACKOFF_IN_PLACE and journal.is_recording:
            await journal.pause(
                wait_name(BACKOFF, self._step.name), until, lambda: call.is_time_up(now()), is_step=True
            )
        while journal.app.step_settings.waits_in_place and not call.is_time_up(now()):
            if journal.job.revoked:
                journal.fail(Suspended())
            journal.check()
            await bridge.sleep(min(max(until - now(), 0), _LOOK_INTERVAL))

    def __enter__(self) -> None:
        journal = self._journal
        self._started_at = journal.clock.estimate()
        if wrappers := journal.app.step_settings.wrappers:
            with ExitStack() as stack:
                for wrapper in wrappers:
                    stack.enter_context(NonSuppressing(wrapper(journal.job, self._step.name, self.id)))
                self._wrappers = stack.pop_all()
        self._token = running_step.set(self)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        # The collector may close an abandoned coroutine in some other context.
        if running_step.get() is self:
            running_step.reset(self._token)
        if self._wrappers is not None:
            self._wrappers.__exit__(kind, error, traceback)
        journal, step = self._journal, self._step
        now = journal.clock.estimate()
        entry = Entry(FORMAT_VERSION, self._identity, SUCCEEDED, now, self._digest, b"", self._started_at)
        if error is None:
            try:
                entry.value = step.parameters.encode_result(self.value)
            except InvalidResult as invalid:
                journal.fail(InvalidResult(f"{invalid} The step has done its work, and a replay would run it again."))
        elif not isinstance(error := unwrapped(error), Exception) or isinstance(error, Reject | DurableError):
            return False
        elif journal.job.revoked:
            return False  # It may have failed because it was told to stop.
        else:
            failures = self._call.failures if self._call else 0
            cause = isinstance(error, Retry) and (error.__cause__ or error.__context__)
            entry.event, entry.error = Event.FAILED, describe(cause or error)
            if failures < step.options.retries and is_retryable(error, step):
                delay = error.countdown if isinstance(error, Retry) else None
                entry.event = Event.BACKED_OFF
                entry.until = now + (step.options.backoff.before(failures + 1) if delay is None else delay)
        self._attempt, self.value = entry, None
        return True

    def result(self) -> Any:
        """Decodes the stored outcome, even in the first run, so that every run of the job gets the same value."""
        call, journal = self._call, self._journal
        assert call is not None
        assert call.outcome is not None
        if (error := call.outcome.error) is not None:
            failed = StepFailed(self._step.name, error.type, error.message, error.traceback, call.failures)
            raise journal.failure(self._identity, failed)
        try:
            return self._step.parameters.decode_result(call.outcome.value)
        except InvalidResult as invalid:
            fix = "Restore its return type, or rename the step to have it run again. Then replay the job."
            journal.fail(InvalidResult(f"{invalid} {fix}"))
