"""Decides which arguments of a decoded call are passed by position and which by keyword."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from bullwork.serialization.interface import Interface


class Passing:
    def __init__(self, declared: Interface, interface: Interface, defaults: Mapping[str, Any]) -> None:
        """`declared` is what the function itself takes, and `interface` what it takes through its decorators."""
        self._declared = declared
        self._interface = interface
        self._defaults = defaults
        self._supplied_first = set(declared.positional[:1]) - set(interface.positional)

    def note_for(self, bound_by: Interface, count: int, named: Mapping[str, Any]) -> list[str] | None:
        """The names of a call's `count` positional arguments, or None if they are the usual ones."""
        passed = [*bound_by.positional, str(bound_by.rest)][:count]
        return None if passed == self._usual(named) else passed

    def call(self, named: Mapping[str, Any], positional: list[str] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `args` and `kwargs` for these arguments. Raises KeyError if a required one is missing.

        A default is passed only where a later positional argument needs it to fill a gap.
        """
        for name in self._interface.required:
            if name not in named:
                raise KeyError(name)
        kwargs, args, rest = dict(named), list[Any](), self._declared.rest
        for name in positional if positional is not None and self._is_current(positional) else self._usual(named):
            if name == rest:
                args += kwargs.get(name, ())
            else:
                args.append(kwargs.pop(name) if name in kwargs else self._defaults[name])
        if rest is not None:
            kwargs.pop(rest, None)
        return tuple(args), kwargs

    def _usual(self, named: Mapping[str, Any]) -> list[str]:
        """The arguments to pass by position if the data has no note on that, as when it is from `send` or Node.

        They are those before the first omitted one, and any that cannot be passed by keyword.
        """
        # Such data may also give the first parameter although a decorator supplies it.
        interface = self._interface if self._supplied_first.isdisjoint(named) else self._declared
        if interface.rest is not None and named.get(interface.rest):
            return [*interface.positional, interface.rest]
        count = len(list(takewhile((named.keys() - interface.supplied_by_keyword).__contains__, interface.positional)))
        for index, name in enumerate(interface.positional[count:], count):
            if name in named and name not in interface.keywords:
                count = index + 1
        return list(interface.positional[:count])

    def _is_current(self, positional: list[str]) -> bool:
        """Whether a note's names fit this version of the task. If not, they could put a value in the wrong place."""
        every = [*self._interface.positional, self._interface.rest]
        starts = range(len(self._interface.perhaps_supplied) + 1)
        return any(every[start : start + len(positional)] == positional for start in starts)
