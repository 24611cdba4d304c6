"""A task as it was declared: its function, its name and its options."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from bullwork.errors import InvalidArguments, InvalidOption, did_you_mean
from bullwork.model.keys import GIVEN, KeyRule, key_text
from bullwork.model.message import Line, Options
from bullwork.model.options import CallKeywords, TaskOptions
from bullwork.serialization.parameters import Call, Parameters
from bullwork.support import checks
from bullwork.support.modules import importable_name

#: The prefix that tells the name of a `limit_group` from the name of a task.
GROUP = "limit_group:"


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
        #: True for an `async def`, even if a plain decorator wraps it.
        self.runs_on_loop = self.is_async or inspect.iscoroutinefunction(inner)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidOption(f"Task {self.name!r} is a generator, which no worker would iterate.")
        if options.executor == ("thread" if self.is_async else "async"):
            raise InvalidOption(
                f"Task {self.name!r} cannot use executor={options.executor!r}: "
                "`async def` runs on the loop and `def` in a thread."
            )
        self.parameters = Parameters(self.name, function, raw=options.raw, call_options=CallKeywords.__annotations__)
        for option in ("limit_key", "fair_key", "order_key"):
            if (path := getattr(options, option)) and (name := path.partition(".")[0]) not in self.parameters.names:
                hint = did_you_mean(name, self.parameters.names)
                problem = "is not" if name == path else "does not start with"
                raise InvalidOption(f"{option}={path!r} {problem} a parameter of task {self.name!r}.{hint}")
        #: The name under which its limits keep their counts and their lines.
        self.limit_name = GROUP + options.limit_group if options.limit_group else self.name

    def error_handlers(self, given: str | None) -> str | None:
        """`Options.on_error` for a job whose call has these handlers. A higher layer adds the task's own."""
        return given

    def check_group(self, others: Iterable[TaskDefinition]) -> None:
        """Raises if one of the others is in this task's `limit_group`, and has other limits."""
        for other in others:
            if other.limit_name == self.limit_name and other.name != self.name:
                for option in ("rate_limit", "max_concurrency", "limit_key"):
                    own, others_value = getattr(self.options, option), getattr(other.options, option)
                    if (bool(own) != bool(others_value)) if option == "limit_key" else own != others_value:
                        fix = "a limit_key, or neither" if option == "limit_key" else f"the same {option}"
                        raise InvalidOption(
                            f"Tasks {other.name!r} and {self.name!r} share limit_group={self.options.limit_group!r} "
                            f"but differ in {option}. Give both {fix}."
                        )

    def limit_key_of(self, call: Call) -> str:
        """Names the count that a decoded call belongs to. It runs users' serializers, which can raise anything."""
        if self.options.limit_key is None:
            return ""
        value = self.parameters.key_of(call, self.options.limit_key)
        return value.decode() if len(value) <= 64 else hashlib.sha256(value).hexdigest()

    def line_for(self, key: str, priority: int) -> Line:
        """Where a job waits for its limit. The parameter's name keeps the lines apart when `limit_key` changes."""
        path = "" if self.options.limit_group else self.options.limit_key or ""
        return Line(self.limit_name, f"{priority}:{path}:{key}")

    def key_rule(self, *, is_fair_given: bool, is_order_given: bool) -> KeyRule:
        fair, order = self.options.fair_key or "", self.options.order_key or ""
        return KeyRule(GIVEN if is_fair_given else fair, GIVEN if is_order_given else order, self.name)

    def keys_of(self, call: Call, rule: KeyRule, given: Options) -> tuple[str | None, str | None]:
        """The fair key and the order key of a decoded call."""
        fair = given.fair_key if rule.fair == GIVEN else self._key_at(call, rule.fair)
        if rule.order == GIVEN:
            return fair, given.order_key
        return fair, fair if rule.order == rule.fair else self._key_at(call, rule.order)

    def _key_at(self, call: Call, path: str) -> str | None:
        value = self.parameters.value_at(call, path) if path else None
        try:
            return key_text(value)
        except TypeError:
            raise InvalidArguments(
                f"The key {path!r} of {self.name} must be a plain value, such as a string or a number."
            ) from None


def stored_names(task: object, known: Mapping[str, TaskDefinition]) -> tuple[str, ...]:
    """The names that a filter by this task, or by this name, looks for. There are none if `task` is None.

    Jobs that were stored before a task was renamed still have its old name, so a task stands for its aliases too. An
    alias stands only for itself, which lets users see whether any such jobs are left.
    """
    if task is None:
        return ()
    name = checks.task_name(task)
    found = task if isinstance(task, TaskDefinition) else known.get(name)
    return (name, *found.options.aliases) if found is not None and found.name == name else (name,)


def _default_name(function: Callable[..., Any]) -> str:
    return f"{importable_name(function.__module__)}.{function.__name__}"
