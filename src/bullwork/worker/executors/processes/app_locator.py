"""Works out what another process must import to have the same app, and imports it there."""

from __future__ import annotations

import importlib
import logging
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NoReturn

from bullwork.brokers import open_backend
from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption, Unsupported
from bullwork.support import importing
from bullwork.worker.executors.processes.protocol import AppLocation

log = logging.getLogger("bullwork.worker")

_MAINS = ("__main__", "__mp_main__")
_FIX = (
    "Define the app and the task at the top level of a .py file, and keep the code that enqueues jobs or starts "
    'the worker under `if __name__ == "__main__":`.'
)


def locate(app: Runtime) -> AppLocation:
    tasks = {task.name: task for task in app.tasks.values() if task.options.executor == "process"}
    homes = [task.function.__module__ for task in tasks.values()]
    if (entry := importing.entry_modules.get(app)) is not None:
        homes.insert(0, entry.__name__)
    home, attribute = next(_names_of(app, homes), (None, ""))
    if home is None:
        raise not_importable(list(tasks), "its app is not a global variable of any module")
    wrappers = [getattr(each, "__module__", "") for each in (*app.middlewares, app.lifespan)]
    modules = []
    for name in dict.fromkeys([home, *homes, *(name for name in wrappers if name not in _MAINS)]):
        if name in sys.modules:
            if (place := _name_or_file(sys.modules[name])) is None:
                raise not_importable(list(tasks), "it was not defined in a .py file")
            modules.append(place)
    return AppLocation(
        path=[os.path.abspath(entry) for entry in sys.path],
        argv=[argument.encode(errors="replace").decode() for argument in sys.argv],
        modules=modules,
        attribute=attribute,
        tasks=list(tasks),
        middlewares=len(app.middlewares),
        connection=app.connection,
        log_levels={"": logging.root.level} | {each.name: each.level for each in named_loggers() if each.level},
    )


def import_app(location: AppLocation) -> Runtime:
    sys.path[:], sys.argv[:] = location.path, location.argv
    try:
        modules = [
            (importing.import_file if os.sep in each else importlib.import_module)(each) for each in location.modules
        ]
        app = getattr(modules[0], location.attribute, None)
        if isinstance(app, Runtime):
            app.import_tasks()
    except (Exception, SystemExit) as error:
        cause = error.__cause__ if isinstance(error, importing.AppNotLoaded) and error.__cause__ else error
        raise not_importable(
            location.tasks, f"importing it there failed:\n{importing.users_traceback(cause)}\n"
        ) from None
    if not isinstance(app, Runtime):
        raise not_importable(location.tasks, f"importing {location.modules[0]} does not make its app")
    if missing := [name for name in location.tasks if name not in app.tasks]:
        raise not_importable(missing, "importing its module does not define it")
    if len(app.middlewares) < location.middlewares:
        log.warning('Middleware that is added after the app is imported does not wrap executor="process" handlers.')
    if app.connection != location.connection:
        url, namespace, results = location.connection
        app.backend = open_backend(url, namespace, False if isinstance(results, bool) else results)
    if location.connection[0].startswith("memory:"):
        app.enqueue_wrappers.append(_refuse_enqueue)
    return app


def _refuse_enqueue(_: object) -> NoReturn:
    raise Unsupported(
        'A handler with executor="process" cannot enqueue on memory://, which its process does not share with the '
        "worker. Use sqlite:///bullwork.db."
    )


def not_importable(tasks: list[str], why: str) -> InvalidOption:
    why += "" if why.endswith("\n") else ". "
    return InvalidOption(
        f'The task {tasks[0]!r} has executor="process", but another process cannot import it: {why}{_FIX}'
    )


def named_loggers() -> list[logging.Logger]:
    return [each for each in list(logging.root.manager.loggerDict.values()) if isinstance(each, logging.Logger)]


def _names_of(app: Runtime, likely: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each module and attribute that holds the app. The main script comes last, because importing it again
    runs all its code that is not under `if __name__ == "__main__":`."""
    for name in sorted([*likely, *sys.modules], key=_MAINS.__contains__):
        if issubclass(type(module := sys.modules.get(name)), ModuleType):
            yield from ((name, attribute) for attribute, value in list(vars(module).items()) if value is app)


def _name_or_file(module: ModuleType) -> str | None:
    if module.__name__ not in _MAINS:
        return module.__name__
    if module.__spec__ is not None:
        return module.__spec__.name
    file = getattr(module, "__file__", None) or ""
    return os.path.abspath(file) if file.endswith(".py") else None
