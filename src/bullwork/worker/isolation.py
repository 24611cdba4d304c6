"""Keeps one job's changes to its context from reaching another job."""

from __future__ import annotations

import contextvars
import decimal


def own_decimal_context() -> None:
    """A copy of a context shares its values, and `decimal` changes its value in place."""
    decimal.setcontext(decimal.getcontext().copy())


class AppContext:
    """The context variables as the app's import and lifespan left them. Each job starts from a copy."""

    def __init__(self) -> None:
        self.variables = contextvars.copy_context()
        #: If so, each job must call `own_decimal_context`. If not, `decimal` makes one for a job that needs it.
        self.has_decimal = any(isinstance(value, decimal.Context) for value in self.variables.values())
        if self.has_decimal:
            self.variables.run(own_decimal_context)
