"""A task as it was declared: its function, its name and its options."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

from bullwork.errors import InvalidOption, did_you_mean
from bullwork.model.message import Line
from bullwork.model.options import CallKeywords, TaskOptions
from bullwork.serialization.parameters import Call, Parameters
from bullwork.support import checks
from bullwork.support.modules import importable_name


class TaskDefinition:
    def __init__(self, function: Callable[..., Any], options: TaskOptions) -> None:
        if not (inspect.isfunction(inner := inspect.unwrap(function)) or any(map(inspect.ismethod, (inner, function)))):
            raise InvalidOption(
                f"@app.task takes a function, not {function!r}. Give options by keyword, as in @app.task(name='...')."
            )
        self.function = function
        self.options = options
        self.name = options.name or checks.name("A task name", _default_name(function))
        self.is_async = inspect.iscoroutinefunction(function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidOption(f"Task {self.name!r} is a generator, which no worker would iterate.")
        if options.executor == ("thread" if self.is_async else "async"):
            raise InvalidOption(
                f"Task {self.name!r} cannot use executor={options.executor!r}: "
                "`async def` runs on the loop and `def` in a thread."
            )
        self.parameters = Parameters(self.name, function, raw=options.raw, call_options=CallKeywords.__annotations__)
        if (key := options.limit_key) is not None and key not in self.parameters.names:
            hint = did_you_mean(key, self.parameters.names)
            raise InvalidOption(f"limit_key={key!r} is not a parameter of task {self.name!r}.{hint}")

    def error_handlers(self, given: str | None) -> str | None:
        """`Options.on_error` for a job whose call has these handlers. A higher layer adds the task's own."""
        return given

    def limit_key_of(self, call: Call) -> str:
        """Names the count that a decoded call belongs to. It runs users' serializers, which can raise anything."""
        if self.options.limit_key is None:
            return ""
        value = self.parameters.key_of(call, self.options.limit_key)
        return value.decode() if len(value) <= 64 else hashlib.sha256(value).hexdigest()

    def line_for(self, key: str, priority: int) -> Line:
        """Where a job waits for its limit. The parameter's name keeps the lines apart when `limit_key` changes."""
        return Line(self.name, f"{priority}:{self.options.limit_key or ''}:{key}")


def _default_name(function: Callable[..., Any]) -> str:
    return f"{importable_name(function.__module__)}.{function.__name__}"
