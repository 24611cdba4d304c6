"""Decorators as applications write them. Each reports the arguments that it saw along with the function's result."""

import functools
import inspect

from tests.values.observing import observe


def _report(args, kwargs, result):
    seen = [observe(args), observe(dict(kwargs))]
    if not inspect.isawaitable(result):
        return [seen, result]

    async def finish():
        return [seen, await result]

    return finish()


def spying(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return _report(args, {**kwargs}, function(*args, **kwargs))

    return wrapper


def session_if_absent(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if "session" not in kwargs:
            kwargs["session"] = "opened"
        return _report(args, {**kwargs}, function(*args, **kwargs))

    return wrapper


def session_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return _report(args, {**kwargs}, function("opened", *args, **kwargs))

    return wrapper


def session_first_indirectly(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return _report(args, kwargs, functools.partial(function, "opened")(*args, **kwargs))

    return wrapper


def with_own_keywords(function):
    @functools.wraps(function)
    def wrapper(*args, dry_run=False, **kwargs):
        tenant = kwargs.pop("tenant", None)
        return _report((dry_run, tenant, *args), {**kwargs}, function(*args, **kwargs))

    return wrapper


def with_own_first(function):
    @functools.wraps(function)
    def wrapper(tenant, *args, **kwargs):
        return _report((tenant, *args), {**kwargs}, function(*args, **kwargs))

    return wrapper


class Session:
    """Not data."""
