"""One entry of the `TASKS` setting, checked. Django 5.2 has no such setting of its own, so nothing here needs it to."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from typing import Any

import django
from django.conf import global_settings, settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption, did_you_mean
from bullwork.integrations.django import database
from bullwork.model.options import TaskKeywords, TaskOptions, checked_task_defaults
from bullwork.support import checks

BACKEND = "bullwork.integrations.django.Backend"
HAS_DJANGO_TASKS = django.VERSION >= (6, 0)

_STORAGE_OPTIONS = ("url", "database", "results")
_APP_OPTIONS = ("namespace", "lifespan", "visibility_timeout", "result_ttl", "include", "routes", "default_queue")
# The options that are left out define the task, and a setting must not change those while it has stored jobs.
_TASK_OPTIONS = [name for name in TaskKeywords.__annotations__ if name not in ("name", "aliases", "raw")]


class OtherBackend(ImproperlyConfigured):
    """The alias belongs to a backend that is not bullwork's."""


class Mode(enum.Enum):
    """What becomes of a job."""

    STORED = enum.auto()
    IMMEDIATE = enum.auto()
    DUMMY = enum.auto()


def entries() -> Mapping[str, Mapping[str, Any]]:
    """The project's own `TASKS`, and not Django 6's default for it."""
    given = getattr(settings, "TASKS", None)
    return given if given and given is not getattr(global_settings, "TASKS", None) else {}


def entry_of(alias: str) -> Mapping[str, Any]:
    if alias in (given := entries()):
        return given[alias]
    if alias == "default" and not given:
        return {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"}  # As in Django 6.
    raise ImproperlyConfigured(f"The TASKS setting has no {alias!r}.{did_you_mean(alias, given)}")


def require_setting() -> None:
    """A project that forgot `TASKS` would run jobs inside its requests, and keep none of those that fail."""
    if not entries():
        raise ImproperlyConfigured(
            "The project has no TASKS setting, so its jobs have nowhere to go. To keep them in its database, set "
            f'TASKS = {{"default": {{"BACKEND": "{BACKEND}", "OPTIONS": {{"database": "default"}}}}}}.'
        )


class Configuration:
    def __init__(self, alias: str, entry: Mapping[str, Any]) -> None:
        self.alias = alias
        self._backend: str = entry.get("BACKEND", BACKEND).strip()
        self.mode = self._mode()
        given = {str(key).strip().lower(): value for key, value in entry.get("OPTIONS", {}).items()}
        if self.mode is not Mode.STORED:
            given = {key: given[key] for key in given.keys() & {*_APP_OPTIONS, "task_options"}} | {"url": "memory://"}
        try:
            checks.keywords("OPTIONS", given, (*_STORAGE_OPTIONS, *_APP_OPTIONS, "task_options"))
            self.task_options = _checked_task_options(given.pop("task_options", {}))
            url, name = given.pop("url", None), given.pop("database", None)
            if name is not None and (url or given.get("results")):
                raise InvalidOption("database keeps the jobs and their results, so leave out url and results.")
            #: The alias of the Django database that holds the jobs.
            self.database = None if name is None else database.checked_alias(name)
            #: Holds the checked settings, and is never used as an app.
            self.settings = Runtime("memory://" if self.database else url or _default_url(), **given)
        except InvalidOption as error:
            raise ImproperlyConfigured(f"TASKS[{alias!r}]: {error}") from None
        #: A worker drains earlier ones first.
        self.queues: list[str] = list(entry.get("QUEUES", [self.settings.default_queue]))

    def require_stored_jobs(self) -> None:
        require_setting()
        if self.mode is not Mode.STORED:
            raise self._wrong_backend()

    def _mode(self) -> Mode:
        if self._backend in (BACKEND, "bullwork.integrations.django.backend.Backend"):
            return Mode.STORED
        names = {self._backend.rpartition(".")[2]}
        if HAS_DJANGO_TASKS and not names & {"ImmediateBackend", "DummyBackend"}:
            try:
                kind = import_string(self._backend)
            except ImportError as error:
                raise self._wrong_backend() from error
            if issubclass(kind, import_string(BACKEND)):
                return Mode.STORED
            names = {base.__name__ for base in kind.__mro__}
        for name, mode in (("ImmediateBackend", Mode.IMMEDIATE), ("DummyBackend", Mode.DUMMY)):
            if name in names:
                return mode
        raise self._wrong_backend()

    def _wrong_backend(self) -> OtherBackend:
        return OtherBackend(
            f"TASKS[{self.alias!r}] uses {self._backend.rpartition('.')[2]}. "
            f'Set its BACKEND to "{BACKEND}", or name another alias.'
        )


def _checked_task_options(given: object) -> Mapping[str, Mapping[str, Any]]:
    if not (isinstance(given, Mapping) and all(isinstance(each, Mapping) for each in given.values())):
        raise InvalidOption("task_options maps a task's path or '*' to options: {'*': {'retries': 3}}.")
    for path, options in given.items():
        checks.keywords(f"task_options[{path!r}]", options, _TASK_OPTIONS)
        (checked_task_defaults if path == "*" else TaskOptions.checked)(options)
    return given


def _default_url() -> str | None:
    """A web server and a worker rarely share a working directory, so the file goes in the project's."""
    folder = getattr(settings, "BASE_DIR", None)
    if folder is None or os.environ.get("BULLWORK_URL", "").strip():
        return None
    return f"sqlite:///{os.path.join(folder, 'bullwork.db')}"
