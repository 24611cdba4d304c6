"""Keeps one job's changes to its context from reaching another job."""

from __future__ import annotations

import contextvars
import decimal
from operator import attrgetter

_settings = attrgetter("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps")


def own_decimal_context() -> None:
    """A copy of a context shares its values, and `decimal` changes its value in place."""
    decimal.setcontext(decimal.getcontext().copy())


class AppContext:
    """The context variables as the app's import and lifespan left them. Each job starts from a copy."""

    def __init__(self) -> None:
        arithmetic = decimal.getcontext()
        self.variables = contextvars.Context()
        for variable, value in contextvars.copy_context().items():
            if value is not arithmetic:
                self.variables.run(variable.set, value)
        #: If so, each job must call `own_decimal_context`. If not, `decimal` makes one for a job that needs it.
        self.has_decimal = _settings(arithmetic) != _settings(decimal.DefaultContext)
        if self.has_decimal:
            self.variables.run(decimal.setcontext, arithmetic.copy())
