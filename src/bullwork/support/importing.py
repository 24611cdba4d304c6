"""Imports users' code, and reports its errors without bullwork's own frames."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from bullwork.errors import BullworkError, did_you_mean

_MACHINERY = (str(Path(__file__).parents[1]) + os.sep, str(Path(importlib.__file__).parent) + os.sep, "<frozen ")

#: For each loaded app, the module that the command line named. Importing that module sets the app up in full.
entry_modules: dict[object, ModuleType] = {}


class AppNotLoaded(BullworkError):
    """The named app does not exist, or importing it failed."""


def import_file(name: str) -> ModuleType:
    """Imports a file under the name that other code would import it by, so that its tasks keep their names."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.is_dir():
        path /= "__init__.py"
    elif not path.suffix:
        path = path.with_suffix(".py")
    if not path.is_file():
        hint = did_you_mean(path.name, [sibling.name for sibling in path.parent.glob("*.py")])
        raise AppNotLoaded(f"There is no file {str(path)!r}.{hint}")
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    with users_code(repr(name)):
        module = importlib.import_module(".".join(parts))
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise AppNotLoaded(f"{name!r} has the name of another module, {module!r}. Rename the file.")
    return module


@contextmanager
def users_code(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise AppNotLoaded(f"Could not import {what}:\n{users_traceback(error)}") from error


def users_traceback(error: BaseException) -> str:
    """The error with the files and lines that led to it, less those of bullwork and of the import system."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_MACHINERY)]
    return "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()
