"""Storage. `contracts` says what is asked of it; each subpackage is one kind of broker."""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from bullwork.brokers.registry import kind_of
from bullwork.errors import InvalidOption

if TYPE_CHECKING:
    from bullwork.brokers.contracts import Backend


def open_backend(url: str, namespace: str, results: str | Literal[False] | None = None) -> Backend:
    """Builds the set-up for normalised URLs. Nothing connects until it is used."""
    from bullwork.brokers.contracts import Feature, Transport

    backend = _open(url, namespace)
    if results is False:
        return dataclasses.replace(backend, features=backend.features - {Feature.RESULTS})
    if results is None or (results == url and backend.jobs is not None):
        return backend
    from bullwork.brokers.split import with_store

    store = _open(results, namespace)
    if store.ledger is None:
        raise InvalidOption(
            f"{kind_of(results).name} cannot keep results. Give results= a PostgreSQL, Redis, SQLite or memory URL."
        )
    if isinstance(backend.broker, Transport):
        backend.broker.clock = store.broker.clock
    joined = with_store(backend, store)
    joined.broker.clock = backend.broker.clock
    return dataclasses.replace(joined, schemas=backend.schemas + store.schemas)


def _open(url: str, namespace: str) -> Backend:
    kind = kind_of(url)
    try:
        open_kind: Callable[[str, str], Backend] = pkgutil.resolve_name(kind.opener)
    except ModuleNotFoundError as error:
        if kind.extra is None:
            raise
        raise InvalidOption(
            f"{kind.name} needs the package {error.name}. Install bullwork with its {kind.extra!r} extra."
        ) from None
    try:
        return open_kind(url, namespace)
    except InvalidOption as error:
        # A parser's own error can quote a password, and error trackers show even a suppressed context.
        error.__context__ = None
        raise
