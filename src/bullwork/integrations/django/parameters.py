"""Checks a job's data against the Django task that it calls, at the enqueue and in the worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from django.tasks.base import Task

from bullwork.errors import InvalidArguments, UnknownParameter
from bullwork.serialization.decorators import interface_of
from bullwork.serialization.interface import WrongCall
from bullwork.serialization.parameters import Call, Parameters


class DjangoParameters(Parameters):
    """For the function that runs a Django task. Its first two parameters hold that task's arguments and keywords."""

    def __init__(self, task: Task[..., Any], runner: Callable[..., Any]) -> None:
        super().__init__(task.module_path, runner, raw=False)
        self._inner = interface_of(task.func).without_first(int(task.takes_context))

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        if error := self._problem(args[0], args[1]):
            hint = self._inner.suggestion(error.unknown) if error.unknown else ""
            raise InvalidArguments(f"Invalid arguments for {self._task}: {error}.{hint}")
        return super().encode(args, kwargs)

    def decode(self, data: bytes) -> Call:
        call = super().decode(data)
        args, kwargs = call[0][:2]
        if (error := self._problem(args, kwargs)) and (error.unknown or len(args) > len(self._inner.positional)):
            raise UnknownParameter(f"Invalid arguments for {self._task}: {error}.")
        return call

    def _problem(self, args: Mapping[str, Any], kwargs: Mapping[str, Any]) -> WrongCall | None:
        inner = self._inner
        if not inner.is_certain:
            return None
        # Here keywords are stored apart from positional arguments, so their names cannot clash.
        known = {name: None for name in kwargs if name in inner.keywords or not inner.takes_any_keyword}
        try:
            inner.bind(list(args), known)
        except WrongCall as error:
            return error
        return None
