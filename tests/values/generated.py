"""Tasks with generated signatures, annotations and decorators, and calls of them. Any process makes the same tasks."""

import random
from collections.abc import Sequence
from typing import Any

from bullwork import App
from tests.values import decorators
from tests.values.observing import observe
from tests.values.samples import SAMPLES

app = App("memory://")

EXECUTORS = ("async", "thread", "process")
_DECORATORS = [
    [],
    [],
    [decorators.spying],
    [decorators.spying, decorators.spying],
    [decorators.session_if_absent],
    [decorators.session_first],
    [decorators.session_first, decorators.spying],
    [decorators.session_first_indirectly],
    [decorators.with_own_keywords],
    [decorators.with_own_first],
]


def _typed(rng):
    """An annotation, and a function that picks a value for it."""
    annotation, values = rng.choice(SAMPLES)

    def one():
        return rng.choice(values)

    def some():
        return [one() for _ in range(rng.randrange(3))]

    if isinstance(annotation, str) or annotation is object:
        return annotation, one
    return rng.choice(
        [
            *[(annotation, one)] * 4,
            (list[annotation], some),
            (Sequence[annotation], lambda: tuple(some())),
            (dict[str, annotation], lambda: dict(zip("zay", some(), strict=False))),
            (tuple[annotation, Any], lambda: (one(), 1.0)),
        ]
    )


class Case:
    def __init__(self, seed, executor):
        self._rng = rng = random.Random(seed)
        self._decorators = rng.choice(_DECORATORS)
        self._only = [f"p{n}" for n in range(rng.choice([0, 0, 1, 2]))]
        self._either = [f"e{n}" for n in range(rng.randrange(4))]
        self._keywords = [f"k{n}" for n in range(rng.choice([0, 0, 1, 2]))]
        self._has_rest, self._has_more = rng.random() < 0.25, rng.random() < 0.25
        positional = self._only + self._either
        self._optional = {*positional[rng.randint(0, len(positional)) :], *self._keywords[1:]}
        self._types = {name: _typed(rng) for name in (*positional, *self._keywords, "rest", "more")}
        is_async = executor == "async" or (executor == "process" and rng.random() < 0.5)
        self.source = f"{'async ' * is_async}def handler({self._parameters()}): return observe(dict(locals()))"
        names = {"observe": observe, "__name__": __name__, "Session": decorators.Session}
        exec(self.source, names := names | {f"type_{name}": each[0] for name, each in self._types.items()})
        self.function = names["handler"]
        for decorator in self._decorators:
            self.function = decorator(self.function)
        options = {"executor": "process"} if executor == "process" else {}
        self.task = app.task(name=f"{executor}.{seed}", **options)(self.function)

    def _parameters(self):
        def written(names):
            return [f"{name}: type_{name}" + " = 'default'" * (name in self._optional) for name in names]

        is_first = {decorators.session_first, decorators.session_first_indirectly} & set(self._decorators)
        first = ["session: Session"] if is_first else []
        parts = [*first, *written(self._only), *["/"] * bool(self._only), *written(self._either)]
        keywords = written(self._keywords)
        if decorators.session_if_absent in self._decorators:
            keywords.append(self._rng.choice(["session: Session", "session=None"]))
        parts += ["*rest: type_rest"] if self._has_rest else ["*"] * bool(keywords)
        return ", ".join([*parts, *keywords, *["**more: type_more"] * self._has_more])

    def call(self):
        rng, positional = self._rng, self._only + self._either
        count = rng.randint(len(set(self._only) - self._optional), len(positional))
        args = [self._types[name][1]() for name in positional[:count]]
        if self._has_rest and count == len(positional):
            args += [self._types["rest"][1]() for _ in range(rng.randrange(3))]
        names = [name for name in (*positional[count:], *self._keywords) if name not in self._only]
        pairs = [(name, self._types[name][1]()) for name in names if name not in self._optional or rng.random() < 0.5]
        if self._has_more:
            pairs += [(name, self._types["more"][1]()) for name in rng.sample("xyz", rng.randrange(3))]
        if decorators.with_own_keywords in self._decorators:
            pairs += rng.sample([("dry_run", True), ("tenant", "acme")], rng.randrange(3))
        if decorators.with_own_first in self._decorators:
            args.insert(0, "acme")
        rng.shuffle(pairs)
        return args, dict(pairs)


CASES = {executor: [Case(1000 * n + seed, executor) for seed in range(120)] for n, executor in enumerate(EXECUTORS)}
