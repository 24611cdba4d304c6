"""Finds the app that a command line names."""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
from types import ModuleType

from bullwork.app import App
from bullwork.errors import did_you_mean
from bullwork.support.importing import AppNotLoaded, entry_modules, import_file, users_code

_FORMS = "Name it as in 'tasks:app', 'package.tasks' or 'tasks.py'."


def load_app(target: str) -> App:
    """The app at `module:attribute`, `module` or `file.py`, with its `include` modules imported."""
    if "://" in target:
        # Not echoed, since it may hold a password.
        raise AppNotLoaded(f"An app is needed here, not a URL. {_FORMS}")
    place, _, attribute = (part.strip() for part in target.partition(":"))
    if (folder := os.getcwd()) not in sys.path:
        sys.path.insert(0, folder)
    if place.endswith(".py") or os.sep in place:
        module = import_file(place)
    elif all(place.split(".")):
        module, attribute = _import_dotted(place, attribute)
    else:
        raise AppNotLoaded(f"{target!r} names no module. {_FORMS}")
    app = _named_app(module, attribute) if attribute else _only_app(module)
    with users_code("a module in the app's include="):
        app.import_tasks()
    entry_modules[app] = module
    return app


def _import_dotted(name: str, attribute: str) -> tuple[ModuleType, str]:
    with users_code(repr(name)):
        try:
            return importlib.import_module(name), attribute
        except ModuleNotFoundError as error:
            missing = error.name or ""
            if not f"{name}.".startswith(f"{missing}."):
                raise
    parent_name, _, last = missing.rpartition(".")
    if not parent_name:
        hint = did_you_mean(last, [each.name for each in pkgutil.iter_modules([os.getcwd()])])
        raise AppNotLoaded(f"There is no module {missing!r} in {os.getcwd()} or on Python's path.{hint}")
    parent = sys.modules[parent_name]
    # The user wrote 'tasks.app' and meant 'tasks:app'.
    if missing == name and not attribute and (hasattr(parent, last) or not hasattr(parent, "__path__")):
        return parent, last
    siblings = pkgutil.iter_modules(getattr(parent, "__path__", []), f"{parent_name}.")
    raise AppNotLoaded(f"There is no module {missing!r}.{did_you_mean(missing, [each.name for each in siblings])}")


def _named_app(module: ModuleType, attribute: str) -> App:
    apps = [f"{module.__name__}:{name}" for name in _apps_in(module)]
    target = f"{module.__name__}:{attribute}"
    hint = did_you_mean(target, apps) or (f" Did you mean {apps[0]!r}?" if apps else "")
    found: object = module
    for part in attribute.split("."):
        try:
            found = getattr(found, part)
        except AttributeError:
            raise AppNotLoaded(f"{_label(module)} has no attribute {attribute!r}.{hint}") from None
    if not isinstance(found, App):
        kind = f"{type(found).__module__}.{type(found).__qualname__}".removeprefix("builtins.")
        raise AppNotLoaded(f"{target!r} is of the type {kind}, not a bullwork App.{hint}")
    return found


def _only_app(module: ModuleType) -> App:
    apps = _apps_in(module)
    if not apps:
        raise AppNotLoaded(f"{_label(module)} has no bullwork App. Make one at its top level: app = App()")
    if "app" not in apps and len(set(apps.values())) > 1:
        names = " or ".join(repr(f"{module.__name__}:{name}") for name in apps)
        raise AppNotLoaded(f"{_label(module)} has several apps. Name one: {names}.")
    return apps.get("app") or next(iter(apps.values()))


def _apps_in(module: ModuleType) -> dict[str, App]:
    # Not isinstance(), which would wake lazy proxies such as Django's settings.
    return {name: value for name, value in vars(module).items() if issubclass(type(value), App)}


def _label(module: ModuleType) -> str:
    file = getattr(module, "__file__", None)
    return f"The module {module.__name__!r}" + (f" ({file})" if file else "")
