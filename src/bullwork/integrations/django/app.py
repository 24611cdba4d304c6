"""The project's app. There is one for each alias of `TASKS`, which keeps its tasks while the settings change."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import connections
from django.dispatch import receiver

from bullwork.app import App
from bullwork.brokers import open_backend
from bullwork.brokers.contracts import Backend, UserConnection
from bullwork.errors import InvalidOption, did_you_mean
from bullwork.integrations.django import database, discovery, held_back, immediate, under_test
from bullwork.integrations.django.configuration import (
    HAS_DJANGO_TASKS,
    Configuration,
    Mode,
    OtherBackend,
    entries,
    entry_of,
)
from bullwork.integrations.django.on_commit import AsyncDjangoTask, SyncDjangoTask
from bullwork.model.options import TaskOptions
from bullwork.support.importing import entry_modules
from bullwork.task import Task

if TYPE_CHECKING:
    from bullwork.worker.worker import Worker

#: All that `task_options` can set for a task of `django.tasks`.
DJANGO_TASKS_OPTIONS = (
    "retries",
    "retry_on",
    "backoff",
    "time_limit",
    "soft_time_limit",
    "rate_limit",
    "max_concurrency",
)
# The attributes that `Runtime` derives from its arguments.
_SETTINGS = (
    *("_url", "_results", "namespace", "namespace_is_set", "default_queue", "_routes"),
    *("lifespan", "visibility_timeout", "result_ttl", "_include"),
)

_apps: dict[str, ProjectApp] = {}
_lock = threading.RLock()


@dataclass(eq=False)
class _Setup:
    """One value of `TASKS`. It is kept, so that its jobs or its sandbox come back after `override_settings`."""

    entry: Mapping[str, Any]
    configuration: Configuration
    in_use: Backend | None = None
    #: Differs from `in_use` inside a sandbox.
    opened: Backend | None = None
    opened_for: object = None


class ProjectApp(App):
    """Declaring a task needs no settings. They are read when they are first needed, and again when they change."""

    _sync_task = SyncDjangoTask
    _async_task = AsyncDjangoTask

    def __init__(self, alias: str) -> None:
        super().__init__("memory://")
        self.alias = alias
        #: The tasks that `django.tasks` declared, by name.
        self.django_tasks: dict[str, Any] = {}
        self._declared: dict[str, Mapping[str, Any]] = {}
        self._setups: list[_Setup] = []
        self._setup: _Setup | None = None
        self._has_discovered = False

    @property
    def configuration(self) -> Configuration:
        return (self._setup or self._read_settings()).configuration

    @property
    def backend(self) -> Backend:
        setup = self._setup or self._read_settings()
        if setup.in_use is setup.opened and setup.opened_for != (place := self._place(setup.configuration)):
            with _lock:
                if setup.opened_for != place:
                    self.backend = setup.opened = self._open(setup.configuration)
                    setup.opened_for = place
        assert setup.in_use is not None
        return setup.in_use

    @backend.setter
    def backend(self, backend: Backend) -> None:
        setup = self._setup or self._read_settings()
        backend.broker.result_ttl = self.result_ttl
        if setup.configuration.database and backend.in_memory:
            held_back.follow_transactions(backend, setup.configuration.database)
        self._backend = setup.in_use = backend

    @property
    def connection(self) -> tuple[str, str, str | Literal[False] | None]:
        self.backend  # noqa: B018  # Opening it settles the URL.
        return super().connection

    def declare(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Task[..., Any]:
        with _lock:
            declared: Task[..., Any] = super().task(**options)(function)
            self._declared[declared.name] = options
            if self._setup is not None:
                self._apply_task_options(declared, self._setup.configuration)
        self.follow_settings()
        return declared

    def task(self, function: Any = None, /, **options: Any) -> Any:
        if isinstance(function, str):
            function, options = None, {**options, "name": function}
        TaskOptions.checked(options)
        return (lambda later: self.declare(later, options)) if function is None else self.declare(function, options)

    def follow_settings(self) -> None:
        """Reads the settings if they are loaded and valid. An invalid setting is reported when it is first needed."""
        if self._setup is None and settings.configured:
            with suppress(ImproperlyConfigured):
                self._read_settings()

    def import_tasks(self) -> None:
        # ImmediateBackend runs a job where it is enqueued, which may be while the URLs are being imported.
        if self.configuration.mode is Mode.IMMEDIATE:
            return
        super().import_tasks()
        if apps.ready and not self._has_discovered:
            discovery.import_tasks()
            if HAS_DJANGO_TASKS and self.configuration.mode is Mode.STORED:
                discovery.register_django_tasks(self.alias)
            self._has_discovered = True

    def set_up_worker(self, worker: Worker) -> None:
        if self.configuration.mode is Mode.STORED:
            self._check_task_options()
        if self not in entry_modules and any(task.options.executor == "process" for task in self.tasks.values()):
            # A pool process must set Django up before it imports any task.
            os.environ["BULLWORK_DJANGO_BACKEND"] = self.alias
            entry_modules[self] = import_module("bullwork.integrations.django.main")
        super().set_up_worker(worker)

    def _read_settings(self) -> _Setup:
        entry = entry_of(self.alias)
        setup = next((each for each in self._setups if each.entry == entry), None)
        # Outside the lock, since it may import the project's own backend class.
        setup = setup or _Setup(dict(entry), Configuration(self.alias, entry))
        with _lock:
            if self._setup is None:
                vars(self).update({name: getattr(setup.configuration.settings, name) for name in _SETTINGS})
                for each in set(self.tasks.values()):
                    self._apply_task_options(each, setup.configuration)
                if setup not in self._setups:
                    self._setups.append(setup)
                alias = setup.configuration.database
                self.default_connection = partial(database.open_transaction, alias) if alias else None
                self._setup, self._backend, self._has_discovered = setup, setup.in_use, False
            return self._setup

    def _apply_task_options(self, task: Task[..., Any], configuration: Configuration) -> None:
        """The project's `task_options` for one task override its decorator, which may be in somebody else's app."""
        by_path = configuration.task_options
        defaults, own = by_path.get("*", {}), {**by_path.get(_path_of(task), {}), **by_path.get(task.name, {})}
        if task.name in self.django_tasks:
            defaults = {key: value for key, value in defaults.items() if key in DJANGO_TASKS_OPTIONS}
        try:
            options = TaskOptions.checked({**self._declared[task.name], **own}, defaults)
            if options != task.options:
                vars(task).update(vars(type(task)(self, task.function, options)), parameters=task.parameters)
        except InvalidOption as error:
            raise ImproperlyConfigured(f"TASKS[{self.alias!r}]: task_options for {task.name}: {error}") from None

    def _check_task_options(self) -> None:
        known = {"*", *(task.name for task in self.tasks.values()), *map(_path_of, self.tasks.values())}
        for path, options in self.configuration.task_options.items():
            where = f"TASKS[{self.alias!r}] has task_options for {path!r}"
            if path not in known:
                raise InvalidOption(f"{where}, which is not a task.{did_you_mean(path, known)}")
            if path in self.django_tasks and (others := sorted(options.keys() - DJANGO_TASKS_OPTIONS)):
                raise InvalidOption(f"{where}, but django.tasks has no {others[0]}. Use bullwork's own @task for it.")

    def _place(self, configuration: Configuration) -> object:
        """A value that changes when the jobs must go somewhere else, as at the start of each test. It is never None."""
        if configuration.database:
            return under_test.current_test() or connections.settings[configuration.database]["NAME"] or ()
        return () if configuration.mode is Mode.STORED else under_test.current_test() or ()

    def _open(self, configuration: Configuration) -> Backend:
        if configuration.database:
            # Other connections could neither see into a TestCase's transaction nor, on SQLite, write beside it.
            self._url = "memory://" if under_test.is_testing() else database.url_of(configuration.database)
        backend = open_backend(self._url, self.namespace, self._results)
        if configuration.mode is not Mode.STORED:
            backend.broker.join = _ignore_connection  # type: ignore[method-assign]
        if configuration.mode is Mode.IMMEDIATE:
            return immediate.run_jobs_at_once(self, backend)
        return backend


async def _ignore_connection(connection: UserConnection) -> None:
    return None


def _path_of(task: Task[..., Any]) -> str:
    return f"{task.function.__module__}.{task.function.__qualname__}"


def app_for_declaring(alias: str) -> ProjectApp:
    """Unlike `get_app`, it needs no settings."""
    return _apps.get(alias) or _apps.setdefault(alias, ProjectApp(alias))


def get_app(alias: str = "default") -> ProjectApp:
    """The bullwork app behind an alias of `TASKS`. It imports no tasks, so any module may call it as it loads."""
    app = app_for_declaring(alias)
    app.configuration  # noqa: B018  # Reports a mistake in the settings.
    return app


def apps_in(database: str) -> list[ProjectApp]:
    """The apps that keep their jobs in this one of `DATABASES`."""
    found = []
    for alias in entries():
        with suppress(OtherBackend):
            if get_app(alias).configuration.database == database:
                found.append(get_app(alias))
    return found


def follow_settings() -> None:
    for app in list(_apps.values()):
        app.follow_settings()


@receiver(setting_changed)
def _on_setting_changed(setting: str, **_: object) -> None:
    if setting == "TASKS":
        for app in list(_apps.values()):
            app._setup = None
        follow_settings()
