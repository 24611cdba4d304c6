"""The `bullwork` command. Each subcommand is `command` in the module of its name, imported only when it is run."""

from __future__ import annotations

import errno
import importlib
import sys
from typing import Any

import click

from bullwork.cli.text import printable
from bullwork.errors import BrokerUnavailable, BullworkError, InvalidArguments, InvalidOption, JobTimeout, did_you_mean
from bullwork.support import celery_names

COMMANDS = (
    "worker", "dashboard", "status", "send", "jobs", "find", "show", "signal", "revoke", "run-again", "pause", "resume",
    "purge", "dead", "schedules", "workflows", "events", "migrate",
)  # fmt: skip

#: The first match counts; any other failure is 1. Click also exits with 2 for a mistake in the arguments.
_EXIT_CODES = ((InvalidOption | InvalidArguments, 2), (BrokerUnavailable, 3), (JobTimeout, 4))
_INTERRUPTED = 130

_EXAMPLES = """\b
Examples:
  bullwork worker tasks:app -q default,emails -c 8
  bullwork send tasks:app tasks.add '{"x": 2, "y": 3}' --wait
  bullwork status --url redis://localhost --namespace shop
"""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if (name := cmd_name.strip().lower()) not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (command := self.get_command(ctx, args[0])) is None and not ctx.resilient_parsing:
            hint = celery_names.hint("command", args[0].strip().lower()) or did_you_mean(args[0], COMMANDS)
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        return args[0].strip().lower(), command, args[1:]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise _with_celery_hint(error, ctx) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            # If the pipe is closed, click handles the error quietly. At the interpreter's exit, Python would print it.
            if sys.stdout is not None:
                sys.stdout.flush()
            return result
        except click.NoSuchOption as error:
            raise _with_celery_hint(error, ctx) from None
        except BullworkError as error:
            click.echo(f"Error: {printable(str(error), lines=True)}", err=True)
            ctx.exit(next((code for kind, code in _EXIT_CODES if isinstance(error, kind)), 1))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise click.ClickException("There is no space left for the output or for a temporary file.") from None
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(_INTERRUPTED)


def _with_celery_hint(error: click.NoSuchOption, ctx: click.Context) -> click.UsageError:
    name = error.option_name
    hint = celery_names.hint("flag", name)
    if ctx.invoked_subcommand == "worker":
        hint = hint or celery_names.hint("worker flag", name)
    return click.UsageError(f"No such option {name!r}.{hint}", error.ctx) if hint else error


@click.group(cls=_Commands, epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="bullwork", message="bullwork %(version)s")
def main() -> None:
    """Run workers, send jobs, and look into queues."""
