"""A registered function, and the ways to call it as a job."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack

from bullwork.client.job import Job
from bullwork.client.producer import Route
from bullwork.errors import InvalidArguments, InvalidOption, did_you_mean
from bullwork.model.context import call_directly
from bullwork.model.options import CallKeywords, CallOptions, TaskOptions
from bullwork.serialization.parameters import Parameters
from bullwork.support import checks
from bullwork.support.bridge import run_blocking

if TYPE_CHECKING:
    from bullwork.app import App
    from bullwork.workflow import Signature

P = ParamSpec("P")
R = TypeVar("R")

_NO_KEYWORDS: dict[str, Any] = {}


class Task(Generic[P, R]):
    """A function with parameters P whose jobs give an R."""

    def __init__(self, app: App, function: Callable[..., Any], options: TaskOptions) -> None:
        if not (inspect.isfunction(inspect.unwrap(function)) or inspect.ismethod(function)):
            raise InvalidOption(
                f"@app.task takes a function, not {function!r}. Give options by keyword, as in @app.task(name='...')."
            )
        # Not the function's __dict__, whose entries could hide this class's methods.
        functools.update_wrapper(self, function, updated=())
        self.app = app
        self.function = function
        self.options = options
        self.call_options = CallOptions()
        self.name = options.name or checks.name("A task name", _default_name(function))
        self.is_async = inspect.iscoroutinefunction(function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidOption(f"Task {self.name!r} is a generator, which no worker would iterate.")
        if options.executor == ("thread" if self.is_async else "async"):
            raise InvalidOption(
                f"Task {self.name!r} cannot use executor={options.executor!r}: "
                "`async def` runs on the loop and `def` in a thread."
            )
        if self.is_async and sys.version_info >= (3, 12):
            inspect.markcoroutinefunction(self)
        self._route: Route | None = None
        self.parameters = Parameters(self.name, function, raw=options.raw)
        if (key := options.limit_key) is not None and key not in self.parameters.names:
            hint = did_you_mean(key, self.parameters.names)
            raise InvalidOption(f"limit_key={key!r} is not a parameter of task {self.name!r}.{hint}")

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return call_directly(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def __reduce__(self) -> str:
        """By name, like the function that it replaced, so that a process pool can still be given it."""
        return self.function.__qualname__

    @property
    def route(self) -> Route:
        if self._route is None or self._routed_to is not self.app.backend:
            self._routed_to: object = self.app.backend
            self._route = Route(self.app, self.name, self.options, self.call_options)
        return self._route

    def using(self, **options: Unpack[CallKeywords]) -> Self:
        """The same task, with these options for the calls made through it."""
        task = object.__new__(type(self))
        vars(task).update(vars(self))
        task.call_options = self.call_options.updated("using()", options)
        task._route = None
        return task

    def delay(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Enqueues a call. When this returns, the job is stored."""
        return run_blocking(self.route.enqueue((self.parameters.encode(args, kwargs),)))[0]

    async def adelay(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        return (await self.route.enqueue((self.parameters.encode(args, kwargs),)))[0]

    def delay_many(self, calls: Iterable[tuple[Any, ...] | Mapping[str, Any]]) -> list[Job[R]]:
        """Enqueues a job for each tuple of arguments or dict of keywords. All are checked first."""
        return run_blocking(self.route.enqueue(self._encode_all(calls)))

    async def adelay_many(self, calls: Iterable[tuple[Any, ...] | Mapping[str, Any]]) -> list[Job[R]]:
        return await self.route.enqueue(self._encode_all(calls))

    def s(self, /, *args: Any, **kwargs: Any) -> Signature[R]:
        """A call to run later. In a workflow it takes the previous result as its first argument."""
        from bullwork.workflow import Signature

        return Signature(self, args, kwargs, takes_previous=True)

    def si(self, /, *args: P.args, **kwargs: P.kwargs) -> Signature[R]:
        """A call to run later, which ignores the previous result."""
        from bullwork.workflow import Signature

        return Signature(self, args, kwargs, takes_previous=False)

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


class SyncTask(Task[P, R]):
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        value: R = call_directly(self, args, kwargs)
        return value


class AsyncTask(Task[P, R]):
    # Frameworks look at how this is defined, to decide whether to await the call.
    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        value: R = await call_directly(self, args, kwargs)
        return value


def _default_name(function: Callable[..., Any]) -> str:
    return f"{importable_name(function.__module__)}.{function.__name__}"


def importable_name(module_name: str) -> str:
    """The name under which a worker imports the module, also when it is running as a script."""
    if module_name not in ("__main__", "__mp_main__"):
        return module_name
    module = sys.modules[module_name]
    if module.__spec__ is not None:
        return module.__spec__.name
    if not getattr(module, "__file__", None):
        return "__main__"
    # Not pathlib, which would add a twentieth to the time that importing bullwork takes.
    folder, name = os.path.split(os.path.splitext(os.path.abspath(str(module.__file__)))[0])
    while os.path.basename(folder) and os.path.exists(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    return name
