"""The part of an app that the lower layers need: its settings, its tasks and its storage."""

from __future__ import annotations

# This module cannot be imported for the first time once the main thread has ended. Brokers need it, and the first
# enqueue may come that late, as from an `atexit` handler.
import concurrent.futures.thread  # noqa: F401
import fnmatch
import importlib
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Never, TypeAlias

from bullwork.brokers import open_backend, urls
from bullwork.client.enqueue_middleware import EnqueueMiddleware
from bullwork.client.job_owner import JobOwner
from bullwork.client.serving import is_serving
from bullwork.errors import InvalidOption
from bullwork.model.context import Current
from bullwork.model.definition import TaskDefinition
from bullwork.model.journal import Journal, StepSettings
from bullwork.model.message import DEFAULT_RESULT_TTL, Message
from bullwork.model.options import TaskKeywords, checked_task_defaults
from bullwork.support import checks
from bullwork.support.checks import Duration

if TYPE_CHECKING:
    from bullwork.brokers.contracts import Backend

Lifespan: TypeAlias = Callable[..., AbstractAsyncContextManager[Any]] | AbstractAsyncContextManager[Any]
Middleware: TypeAlias = Callable[[Current], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]
#: Entered around each enqueue, also those that workers make. It may replace a message's options, to add headers.
EnqueueWrapper: TypeAlias = Callable[[Sequence[Message]], AbstractContextManager[object]]

DEFAULT_URL = "sqlite:///bullwork.db"
DEFAULT_NAMESPACE = "bull"


class Runtime:
    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        results: str | Literal[False] | None = None,
        default_queue: str = "default",
        routes: Mapping[str, str] | Mapping[re.Pattern[str], str] | Mapping[Any, str] | None = None,
        lifespan: Lifespan | None = None,
        visibility_timeout: Duration = 12,
        result_ttl: Duration = DEFAULT_RESULT_TTL,
        include: Sequence[str] = (),
        task_defaults: TaskKeywords | None = None,
        **misspelt: Never,
    ) -> None:
        checks.keywords("App()", misspelt, Runtime.__init__.__kwdefaults__ or (), celery="app option")
        if url is None:
            url = os.environ.get("BULLWORK_URL", "").strip() or DEFAULT_URL
        self._url = _anchored(urls.normalised(url))
        self._results = results if results is None or results is False else _anchored(urls.normalised(results))
        self.namespace_is_set = namespace is not None
        self.namespace = DEFAULT_NAMESPACE if namespace is None else checks.name("namespace", namespace)
        self.default_queue = checks.queue_name(default_queue)
        if not isinstance(routes, Mapping | None):
            raise InvalidOption(f"routes must map task-name globs or regexes to queues, not be {routes!r}.")
        self._routes = [(_pattern(key), checks.queue_name(queue)) for key, queue in (routes or {}).items()]
        if not (lifespan is None or callable(lifespan) or hasattr(lifespan, "__aenter__")):
            raise InvalidOption(f"lifespan must be an async context manager or return one, not {lifespan!r}.")
        self.lifespan = lifespan
        self.visibility_timeout = checks.seconds("visibility_timeout", visibility_timeout, positive=True)
        self.result_ttl = checks.seconds("result_ttl", result_ttl, positive=True)
        self._include = [include] if isinstance(include, str) else list(include)
        self._task_defaults = checked_task_defaults({} if task_defaults is None else task_defaults)
        #: By name and by alias.
        self.tasks: Mapping[str, TaskDefinition] = {}
        self.middlewares: list[Middleware] = []
        self.enqueue_middlewares: list[EnqueueMiddleware] = []
        self.enqueue_wrappers: list[EnqueueWrapper] = []
        #: Returns the connection for each call that has no `connection=`, or None to use the broker's own. It may be
        #: async.
        self.default_connection: Callable[[], object] | None = None
        self.steps: dict[str, TaskDefinition] = {}
        self.step_settings = StepSettings()
        self._backend: Backend | None = None
        self._opening = threading.Lock()
        #: The app was made inside a web request or a job, by a factory function that workers may call too.
        self._was_made_on_demand = is_serving()

    def __repr__(self) -> str:
        return f"<App {urls.masked(self._url)} namespace={self.namespace!r}>"

    @property
    def backend(self) -> Backend:
        """The storage behind this app. Its contracts are not a stable API."""
        if self._backend is None:
            with self._opening:
                if self._backend is None:
                    self.backend = open_backend(self._url, self.namespace, self._results)
        assert self._backend is not None
        return self._backend

    @backend.setter
    def backend(self, backend: Backend) -> None:
        backend.broker.result_ttl = self.result_ttl
        self._backend = backend

    @property
    def connection(self) -> tuple[str, str, str | Literal[False] | None]:
        """What `open_backend` needs to reach the same storage from another process. It holds passwords."""
        return self._url, self.namespace, self._results

    @property
    def discards_results(self) -> bool:
        return self._results is False

    def import_tasks(self) -> None:
        """Imports the modules named in `include`. Workers do so when they are made."""
        for module in self._include:
            importlib.import_module(module)

    def set_up_worker(self, worker: Any) -> None:
        """Called with each `Worker` as it is made, so that the layers above can add to it."""

    def journal(self, job: Current) -> Journal:
        """Makes the journal for one run of a job that has steps or is durable. `App` implements this."""
        raise NotImplementedError

    def route(self, task_name: str) -> str | None:
        """The queue of the first route that matches."""
        for pattern, queue in self._routes:
            if pattern.match(task_name):
                return queue
        return None

    def queue_of(self, task: TaskDefinition) -> str:
        """Where the task's jobs go unless their call says otherwise."""
        return self.route(task.name) or task.options.queue or self.default_queue

    @cached_property
    def job_owner(self) -> JobOwner:
        return JobOwner()


def _anchored(url: str) -> str:
    """Makes a relative SQLite path absolute, so that a later chdir cannot split the app over two files."""
    path = url.removeprefix("sqlite:///")
    if path == url or not path or path == ":memory:":
        return url
    return f"sqlite:///{os.path.abspath(os.path.expanduser(path))}"


def _pattern(route: object) -> re.Pattern[str]:
    if isinstance(route, re.Pattern):
        return route
    return re.compile(fnmatch.translate(checks.name("A route's glob", route)))
