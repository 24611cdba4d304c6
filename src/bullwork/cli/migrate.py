"""`bullwork migrate`: makes or upgrades the tables ahead of a deploy."""

from __future__ import annotations

import click
import msgspec
from click.core import ParameterSource

from bullwork import App, InvalidOption
from bullwork.cli.common import AppCommand
from bullwork.cli.output import json_option, print_json, say
from bullwork.support.bridge import run_blocking

_EXAMPLES = ["bullwork migrate tasks:app", "bullwork migrate --url postgresql://db/shop", "bullwork migrate --sql"]


@click.command("migrate", cls=AppCommand, creates=True, examples=_EXAMPLES)
@click.option("--sql", "as_sql", is_flag=True, help="Print PostgreSQL's script, without connecting.")
@json_option
def command(app: App, as_sql: bool, as_json: bool) -> None:
    """Make or upgrade the tables on PostgreSQL or SQLite.

    The first use of a database does this too, if its role may. It is safe to run again, and beside running workers.
    """
    if as_sql:
        click.echo(_script(app), nl=False)
        return
    results = run_blocking(app.backend.migrate())
    if as_json:
        print_json(msgspec.to_builtins(results))
        return
    if not results:
        say(f"{app.backend.label} has no tables to migrate.")
    for each in results:
        if each.found_version == each.version:
            say(f"{each.store} is up to date, at schema version {each.version}.")
        elif each.found_version:
            say(f"Upgraded {each.store} from schema version {each.found_version} to {each.version}.")
        else:
            say(f"Made the tables in {each.store}, at schema version {each.version}.")


def _script(app: App) -> str:
    """The script is the same for every PostgreSQL database, so the user need not name one."""
    sources = map(click.get_current_context().get_parameter_source, ("target", "url", "results"))
    backend = (app if ParameterSource.COMMANDLINE in sources else App("postgresql://")).backend
    if (sql := backend.migration_sql()) is None:
        raise InvalidOption(f"--sql is for PostgreSQL, and this app uses {backend.label}. Leave out one or the other.")
    return sql
