"""A group of commands that runs its `list` command if no other is named."""

from __future__ import annotations

import click


class ListsByDefault(click.Group):
    ignore_unknown_options = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args or ["list"])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0].strip().lower()
        return (name, self.commands[name], args[1:]) if name in self.commands else ("list", self.commands["list"], args)
