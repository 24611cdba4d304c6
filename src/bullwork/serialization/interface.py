"""Which calls a function takes, and the name under which each argument is stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, NamedTuple

from bullwork.errors import did_you_mean


class WrongCall(TypeError):
    def __init__(self, problem: str, unknown: str | None = None) -> None:
        super().__init__(problem)
        #: The keyword that the function does not have, if that is the problem.
        self.unknown = unknown


class Interface(NamedTuple):
    """Like a signature, but it can also describe what a decorated function takes."""

    positional: tuple[str, ...]
    #: The name of `*args`.
    rest: str | None
    keywords: frozenset[str]
    takes_any_keyword: bool
    required: tuple[str, ...]
    #: The function requires these, but a decorator whose source is unclear may supply them.
    perhaps_supplied: tuple[str, ...] = ()
    #: False if the function has such a decorator.
    is_certain: bool = True
    #: A decorator may add these as keywords unless the caller has. It would not notice them if they came by position.
    supplied_by_keyword: frozenset[str] = frozenset()

    @classmethod
    def of(cls, signature: Signature) -> Interface:
        every = signature.parameters.values()

        def names(*kinds: object) -> tuple[str, ...]:
            return tuple(each.name for each in every if each.kind in kinds)

        positional = names(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        keywords = frozenset(names(Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY))
        required = (each.name for each in every if each.default is each.empty and each.name in {*positional, *keywords})
        rest = next(iter(names(Parameter.VAR_POSITIONAL)), None)
        return cls(positional, rest, keywords, bool(names(Parameter.VAR_KEYWORD)), tuple(required))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name: those given by position, and then the keywords in the caller's order."""
        named = dict(zip(self.positional, args))  # noqa: B905
        if len(args) > len(self.positional):
            if self.rest is None:
                raise WrongCall("too many positional arguments")
            named[self.rest] = tuple(args[len(self.positional) :])
        for name in kwargs:
            if name not in self.keywords:
                self._check_other_keyword(name)
            elif name in named:
                raise WrongCall(f"multiple values for argument {name!r}")
        named.update(kwargs)
        for name in self.required:
            if name not in named:
                raise WrongCall(f"missing a required argument: {name!r}")
        return named

    def without_first(self, count: int) -> Interface:
        """What is left to the caller if something else supplies the first arguments."""
        gone = self.positional[:count]
        return self._replace(
            positional=self.positional[count:],
            keywords=self.keywords.difference(gone),
            required=tuple(name for name in self.required if name not in gone),
            perhaps_supplied=tuple(name for name in self.perhaps_supplied if name not in gone),
        )

    def suggestion(self, unknown: str) -> str:
        return did_you_mean(unknown, {*self.positional, *self.keywords})

    def _check_other_keyword(self, name: object) -> None:
        if not isinstance(name, str):
            raise WrongCall(f"keywords must be strings, not {name!r}")
        if name in self.positional and not self.takes_any_keyword:
            raise WrongCall(f"{name!r} can only be given by position")
        if not self.takes_any_keyword:
            raise WrongCall(f"it has no parameter {name!r}", name)
        if name in self.positional or name == self.rest:
            raise WrongCall(f"the keyword {name!r} is also a positional parameter's name")
