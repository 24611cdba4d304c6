"""Storage. `contracts` says what is asked of it; each subpackage is one kind of broker."""

from __future__ import annotations

import dataclasses
from typing import Literal

from bullwork.brokers import urls
from bullwork.brokers.contracts import Backend, Feature, Transport
from bullwork.errors import InvalidOption


def open_backend(url: str, namespace: str, results: str | Literal[False] | None = None) -> Backend:
    """Builds the set-up for normalised URLs. Nothing connects until it is used."""
    backend = _open(url, namespace)
    if results is False:
        return dataclasses.replace(backend, features=backend.features - {Feature.RESULTS})
    if results is None or (results == url and backend.jobs is not None):
        return backend
    if urls.family(results) == "rabbitmq":
        raise InvalidOption("RabbitMQ cannot keep results. Give results= a Redis, SQLite or memory URL.")
    from bullwork.brokers.split import with_store

    store = _open(results, namespace)
    if isinstance(backend.broker, Transport):
        backend.broker.clock = store.broker.clock
    joined = with_store(backend, store)
    joined.broker.clock = backend.broker.clock
    return joined


def _open(url: str, namespace: str) -> Backend:
    try:
        return _open_family(url, namespace)
    except InvalidOption as error:
        # A parser's own error can quote a password, and error trackers show even a suppressed context.
        error.__context__ = None
        raise


def _open_family(url: str, namespace: str) -> Backend:
    # Each client library is imported only if it is used: they take longer to load than all of bullwork.
    family = urls.family(url)
    if family == "redis":
        from bullwork.brokers.redis import open_redis

        return open_redis(url, namespace)
    if family == "rabbitmq":
        try:
            from bullwork.brokers.rabbitmq import open_rabbitmq
        except ModuleNotFoundError as error:
            raise InvalidOption(
                f"RabbitMQ needs the package {error.name}. Install bullwork with its 'rabbitmq' extra."
            ) from None
        return open_rabbitmq(url, namespace)
    from bullwork.brokers.sqlite import open_sqlite

    return open_sqlite(url, namespace)
