"""Works out which calls a decorated function takes.

`functools.wraps` reports the inner function's signature, but the wrapper may supply some of those arguments, or take
others of its own. Signatures do not show this. Under one wrapper `close(17)` fills the first of two parameters, and
under another, which passes a session ahead of it, the second. That decides the names in a job's data, on which
`limit_key` relies. So this module reads the wrapper's source. If there is none, or it does not plainly show what is
passed on, the wrapper is assumed to be able to supply any parameter.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from bullwork.serialization.hints import signature_of
from bullwork.serialization.interface import Interface

_READS = ("get", "items", "keys", "values", "copy")
_LOGS = ("debug", "info", "warning", "error", "exception", "format")


def is_decorated(function: Callable[..., Any]) -> bool:
    """Whether a decorator wraps the function. Unlike a plain function, it could see how arguments are passed."""
    return hasattr(function, "__wrapped__") or hasattr(function, "__signature__")


def interface_of(function: Callable[..., Any]) -> Interface:
    if not hasattr(function, "__wrapped__"):
        return Interface.of(signature_of(function))
    if isinstance(function, partial):
        inner = interface_of(function.func).without_first(len(function.args))
        required = tuple(name for name in inner.required if name not in function.keywords)
        return inner._replace(required=required, supplied_by_keyword=inner.supplied_by_keyword.union(function.keywords))
    if inspect.ismethod(function):
        return interface_of(function.__func__).without_first(1)
    inner = interface_of(function.__wrapped__)
    if hasattr(function, "__signature__") and (declared := Interface.of(signature_of(function))) != inner:
        return declared
    if not isinstance(function, FunctionType):
        return _may_supply_any(inner)
    own, wrapper = _own_interface(function), _Wrapper(function)
    if wrapper.leading is None:
        keywords = inner.keywords | own.keywords | wrapper.taken
        is_subset = own.rest is None and own.positional and set(own.positional) <= set(inner.positional)
        return _may_supply_any(
            inner._replace(keywords=keywords, positional=own.positional if is_subset else inner.positional)
        )
    # An argument that the wrapper passes straight on is stored under the function's name for it.
    renamed = dict(zip(wrapper.leading, inner.positional, strict=False))
    left = inner.without_first(len(wrapper.leading))
    positional = (*(renamed.get(name, name) for name in own.positional), *(left.positional if own.rest else ()))
    required = (
        *(name for name in own.required if renamed.get(name, name) == name),
        *(name for name in left.required if name not in wrapper.supplied),
    )
    interface = Interface(
        positional=tuple(dict.fromkeys(positional)),
        rest=own.rest and left.rest,
        keywords=own.keywords | wrapper.taken | (left.keywords if own.takes_any_keyword else frozenset()),
        takes_any_keyword=own.takes_any_keyword and left.takes_any_keyword,
        required=required,
        perhaps_supplied=left.perhaps_supplied,
        is_certain=left.is_certain,
        supplied_by_keyword=left.supplied_by_keyword | wrapper.supplied,
    )
    return interface if wrapper.are_keywords_clear else _may_supply_any(interface)


def _may_supply_any(inner: Interface) -> Interface:
    required = inner.required + inner.perhaps_supplied
    optional = inner.keywords.difference(required)
    return inner._replace(required=(), perhaps_supplied=required, is_certain=False, supplied_by_keyword=optional)


def _own_interface(function: FunctionType) -> Interface:
    """The wrapper's own parameters. They are read from a bare copy, since it claims the inner function's signature."""
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return Interface.of(inspect.signature(bare))


class _Wrapper:
    """What a wrapper's source shows it to do with its arguments."""

    def __init__(self, function: FunctionType) -> None:
        #: The arguments that it passes ahead of `*args`, by name where they are plain variables. None if unclear.
        self.leading: list[str | None] | None = None
        #: The keywords that it may add, and those that it takes out.
        self.supplied: set[str] = set()
        self.taken: set[str] = set()
        self.are_keywords_clear = True
        self._closure: dict[str, Any] = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is still empty.
                self._closure[name] = cell.cell_contents
        if (definition := _definition(function.__code__, function.__code__.co_filename)) is None:
            return
        self._args = definition.args.vararg and definition.args.vararg.arg
        self._kwargs = definition.args.kwarg and definition.args.kwarg.arg
        self._inner = {name for name, value in self._closure.items() if value is function.__wrapped__}  # type: ignore[attr-defined]
        self._parents = {child: node for node in ast.walk(definition) for child in ast.iter_child_nodes(node)}
        names = [node for each in definition.body for node in ast.walk(each) if isinstance(node, ast.Name)]
        self._calls: list[list[str | None]] = []
        is_clear = [self._read(name) for name in names]
        if all(is_clear) and len(set(map(len, self._calls))) == 1:
            self.leading = self._calls[0]

    def _read(self, name: ast.Name) -> bool:
        """Records one use of a variable. Returns False if it hides which positional arguments the function gets."""
        parent = self._parents[name]
        if name.id in self._inner:
            if isinstance(parent, ast.Call) and parent.func is name:
                return self._read_call(parent)
            return isinstance(parent, ast.Attribute) and parent.attr in ("__name__", "__qualname__", "__module__")
        if name.id == self._kwargs:
            self.are_keywords_clear &= self._read_keywords(parent)
        return name.id != self._args or isinstance(name.ctx, ast.Load)

    def _read_call(self, call: ast.Call) -> bool:
        leading = list(call.args)
        if self._args and not (leading and ast.unparse(leading.pop()) == f"*{self._args}"):
            return False
        self._calls.append([each.id if isinstance(each, ast.Name) else None for each in leading])
        self.supplied.update(each.arg for each in call.keywords if each.arg)
        spread = [ast.unparse(each.value) for each in call.keywords if not each.arg]
        passes_keywords = spread == ([self._kwargs] if self._kwargs else [])
        return passes_keywords and not any(isinstance(each, ast.Starred) for each in leading)

    def _read_keywords(self, parent: ast.AST) -> bool:
        """Records one use of `**kwargs`. Returns False if it hides which keywords the function gets."""
        match parent, self._parents.get(parent):
            case ast.Subscript(slice=key, ctx=ast.Store()), _:
                return self._record(key, self.supplied)
            case ast.Subscript(slice=key, ctx=ast.Del()), _:
                return self._record(key, self.taken)
            case ast.Attribute(attr="setdefault" | "pop" as method), ast.Call(args=[key, *_]):
                return self._record(key, self.taken if method == "pop" else self.supplied)
            case ast.Attribute(attr=method), _:
                return method in _READS
            case ast.Call(func=ast.Attribute(attr=method)), _:
                return method in _LOGS
            case ast.keyword(arg=None), ast.Call(func=ast.Name(id=callee)):
                return callee in self._inner  # Any other function might add to them and then call it.
            case ast.Dict(keys=[None]) | ast.Subscript() | ast.Compare() | ast.FormattedValue(), _:
                return True
        return False

    def _record(self, key: ast.expr, names: set[str]) -> bool:
        value = self._closure.get(key.id) if isinstance(key, ast.Name) else getattr(key, "value", None)
        if isinstance(value, str):
            names.add(value)
        return isinstance(value, str)


@lru_cache(maxsize=256)
def _definition(code: CodeType, filename: str) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """The file's name is part of the cache's key, since code objects from different files can be equal."""
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError, IndexError, TypeError):
        return None
    return node if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name else None
