"""Makes or upgrades the schema `bullwork`.

The files in migrations/ make the tables. Their number is the schema's *version*, and a release refuses a schema with a
higher version than its own. The files in functions/ hold today's functions. These are replaced after any migration, and
whenever `REVISION` has risen. A release accepts a higher revision than its own.

Processes of older releases go on calling the new functions. So a function keeps its parameters, its result and the
meaning of both, and one that needs others gets a new name. Only a later migration may drop the old one.

Users run the script through their own migration tools. So no file may have a percent sign, or a colon that starts a
word, even in a comment. psycopg and SQLAlchemy would take those for parameters.
"""

from __future__ import annotations

from pathlib import Path

from bullwork.brokers.migrations import Migrations
from bullwork.brokers.postgres.connection import Connection, ServerError
from bullwork.brokers.postgres.statements import Statement
from bullwork.errors import BrokerRefused, InvalidOption

#: Raise it in each release that changes anything in functions/.
REVISION = 9

_FOLDER = Path(__file__).parent
MIGRATIONS = Migrations(_FOLDER / "migrations")
_FUNCTIONS = "\n".join(file.read_text("utf-8") for file in sorted((_FOLDER / "functions").glob("*.sql")))
_FRAME = (_FOLDER / "migrate.sql").read_text("utf-8")
_HAS_TABLES = b"SELECT FROM pg_catalog.pg_tables WHERE schemaname = 'bullwork' AND tablename = 'schema_version'"
_VERSION = b"SELECT version, revision FROM bullwork.schema_version"
_INSUFFICIENT_PRIVILEGE = "42501"


def sql() -> str:
    steps = [f"IF found_version < {n} THEN\n{script}END IF;\n" for n, script in enumerate(MIGRATIONS.scripts, 1)]
    return _FRAME.format(latest=MIGRATIONS.latest, revision=REVISION, migrations="\n".join(steps), functions=_FUNCTIONS)


async def bring_up_to_date(connection: Connection, store: str, *, may_migrate: bool) -> None:
    if connection.server_version < 140_000:
        raise BrokerRefused(
            f"{store} is version {connection.server_version // 10_000}, and bullwork needs 14 or newer."
        )
    if connection.server_encoding not in ("UTF8", "SQL_ASCII"):
        raise BrokerRefused(
            f"{store} has the encoding {connection.server_encoding}, which cannot hold every name and key. "
            "Use a database that was created with ENCODING 'UTF8'."
        )
    revision = 0
    if await connection.execute([Statement(_HAS_TABLES)]) != [[]]:
        [[(connection.found_version, revision)]] = await connection.execute([Statement(_VERSION)])
    if not MIGRATIONS.due(connection.found_version, store) and revision >= REVISION:
        return
    lacks = "has the tables of an older bullwork" if connection.found_version else "has no tables for bullwork yet"
    if not may_migrate:
        raise InvalidOption(
            f"{store} {lacks}. If that is the right database, run `bullwork migrate` or start a worker."
        )
    try:
        await connection.execute([Statement(sql().encode())])
    except ServerError as error:
        if error.code != _INSUFFICIENT_PRIVILEGE:
            raise
        [[(role,)]] = await connection.execute([Statement(b"SELECT quote_ident(current_user)")])
        fix = "Run `bullwork migrate` as a role that may, or give such a role the output of `bullwork migrate --sql`."
        if not connection.found_version:
            fix += f" Or have it run: CREATE SCHEMA bullwork AUTHORIZATION {role}"
        verb = "upgrade" if connection.found_version else "make"
        raise BrokerRefused(f"{store} {lacks}, and this role may not {verb} them: {error}. {fix}") from None
