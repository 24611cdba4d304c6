"""The kinds of broker. A new one is a folder beside this file, and an entry here."""

from __future__ import annotations

import re
from typing import NamedTuple

from bullwork.errors import InvalidOption


class Kind(NamedTuple):
    name: str
    schemes: tuple[str, ...]
    #: `module:function`, which takes a URL and a namespace and gives a `Backend`. It is imported only when it is
    #: used, since a client library takes longer to load than all of bullwork.
    opener: str
    #: The extra of bullwork's that installs its client library, if that is optional.
    extra: str | None = None
    #: A lease lasts as long as its worker's connection, so a supervisor must `stand_by` to renew it.
    has_connection_leases: bool = False
    #: Matches the job ids that it cannot store.
    reserved_ids: str | None = None


# SQLAlchemy's URLs name a driver, which bullwork ignores.
_SQLALCHEMY_DRIVERS = ("psycopg", "psycopg_async", "psycopg2", "asyncpg", "pg8000")

KINDS = (
    Kind("SQLite", ("memory", "sqlite"), "bullwork.brokers.sqlite:open_sqlite"),
    Kind(
        "PostgreSQL",
        ("postgresql", "postgres", *(f"postgresql+{driver}" for driver in _SQLALCHEMY_DRIVERS)),
        "bullwork.brokers.postgres:open_postgres",
        "postgres",
    ),
    Kind(
        "Redis",
        ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel", "redis+cluster", "rediss+cluster"),
        "bullwork.brokers.redis:open_redis",
        # A job's key has the same prefix as its queue's own keys, so these ids would collide with them.
        reserved_ids=(
            "(?:.*:)?(?:id|wait|paused|active|priority|delayed|completed|failed|stalled|stalled-check|meta|meta-paused"
            "|repeat|limiter|lock|logs|events)|(?:bw|de|limiter|metrics|repeat):.*"
        ),
    ),
    Kind(
        "RabbitMQ", ("amqp", "amqps"), "bullwork.brokers.rabbitmq:open_rabbitmq", "rabbitmq", has_connection_leases=True
    ),
)
BY_SCHEME = {scheme: kind for kind in KINDS for scheme in kind.schemes}
#: What dj-database-url, django-environ and SQLAlchemy call the same databases.
SCHEME_ALIASES = {
    **dict.fromkeys(("postgis", "pgsql", "psql"), "postgresql"),
    **dict.fromkeys(("sqlite+aiosqlite", "sqlite+pysqlite"), "sqlite"),
}


def kind_of(url: str) -> Kind:
    """The URL must have been through `urls.normalised`."""
    return BY_SCHEME[url.partition("://")[0]]


def check_job_id(id: str) -> None:
    """Every broker refuses the same ids, so that a program that works on one works on all."""
    if any(kind.reserved_ids and re.fullmatch(kind.reserved_ids, id) for kind in KINDS):
        raise InvalidOption(f"The id {id!r} is reserved for the queue's own keys. Choose another.")
