"""A task of an app, and the ways to call it as a job."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack

from bullwork.brokers.registry import check_job_id
from bullwork.client.direct_call import call_directly
from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidArguments
from bullwork.model.definition import TaskDefinition
from bullwork.model.options import CallKeywords, CallOptions, TaskOptions
from bullwork.support import checks
from bullwork.support.blocking import run_blocking

if TYPE_CHECKING:
    from bullwork.client.job import Job
    from bullwork.client.producer import Route

P = ParamSpec("P")
R = TypeVar("R")

_NO_KEYWORDS: dict[str, Any] = {}


class BoundTask(TaskDefinition, Generic[P, R]):
    """The part of `Task` that enqueues jobs. It is here because the layers below `task.py` need it too."""

    def __init__(self, app: Runtime, function: Callable[..., Any], options: TaskOptions) -> None:
        super().__init__(function, options)
        # Not the function's __dict__, whose entries could hide this class's methods.
        functools.update_wrapper(self, function, updated=())
        if self.is_async and sys.version_info >= (3, 12):
            inspect.markcoroutinefunction(self)
        self.app = app
        self.call_options = CallOptions()
        self._route: Route | None = None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return call_directly(self.app, self, args, kwargs)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def __reduce__(self) -> str:
        """Pickles the task by name, like the function that it replaced, so that it can still go to a process pool."""
        return self.function.__qualname__

    @property
    def route(self) -> Route:
        if self._route is None or self._routed_to is not self.app.backend:
            from bullwork.client.producer import Route

            self._routed_to: object = self.app.backend
            self._route = Route(self.app, self.name, self, self.call_options)
        return self._route

    def using(self, **options: Unpack[CallKeywords]) -> Self:
        """Returns a copy of the task whose calls have these options, as in `add.using(countdown=60).delay(2, 3)`.

        The task itself does not change. Raises InvalidOption for a bad option, or for two that conflict.
        """
        task = object.__new__(type(self))
        task.__dict__ = self.__dict__.copy()
        task.call_options = with_options(self.call_options, "using()", options)
        task._route = None
        return task

    def delay(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Enqueues a call with these arguments, and returns the job's handle once the job is stored.

        Raises InvalidArguments if the arguments do not fit the task or cannot be stored, Unsupported if the broker
        lacks a feature that the options need, and BrokerUnavailable if it did not confirm the job in time.
        """
        return run_blocking(self.route.enqueue_one(self.parameters.encode(args, kwargs)))

    async def adelay(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        return await self.route.enqueue_one(self.parameters.encode(args, kwargs))

    def delay_many(self, calls: Iterable[tuple[Any, ...] | Mapping[str, Any]]) -> list[Job[R]]:
        """Enqueues a job for each tuple of arguments or dict of keywords, and returns their handles in order.

        It raises what `delay` does, and checks all the calls before it stores any. If the broker fails partway, the
        `enqueued` attribute of the BrokerUnavailable lists the jobs that were stored.
        """
        return run_blocking(self.route.enqueue(self._encode_all(calls)))

    async def adelay_many(self, calls: Iterable[tuple[Any, ...] | Mapping[str, Any]]) -> list[Job[R]]:
        return await self.route.enqueue(self._encode_all(calls))

    def _encode_all(self, calls: Iterable[object]) -> list[bytes]:
        encode = self.parameters.encode
        datas: list[bytes] = []
        for call in checks.several("calls", calls):
            try:
                if isinstance(call, tuple):
                    datas.append(encode(call, _NO_KEYWORDS))
                elif isinstance(call, Mapping):
                    datas.append(encode((), call))
                else:
                    raise InvalidArguments(
                        f"It is a {type(call).__name__}, not a tuple of arguments or a dict of keywords. "
                        "Write a single argument as (value,)."
                    )
            except InvalidArguments as error:
                raise InvalidArguments(f"Nothing was enqueued: see calls[{len(datas)}]. {error}") from None
        return datas


def with_options(options: CallOptions, where: str, given: Mapping[str, Any]) -> CallOptions:
    options = options.updated(where, given)
    if options.id is not None:
        check_job_id(options.id)
    return options
