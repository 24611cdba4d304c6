"""How every command but `worker` finds its store: an app, `--url`, or what `App()` would use."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, redirect_stdout
from typing import Any

import click

from bullwork import App, InvalidOption
from bullwork.admin import Admin
from bullwork.cli.output import remark
from bullwork.cli.text import printable
from bullwork.errors import did_you_mean
from bullwork.support.bridge import run_blocking

yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")

_APP_SHAPE = re.compile(r"[\w.]+:[^\W\d][\w.]*|[^{]+\.py(:[\w.]+)?")
_TAKES_APP = "bullwork.takes_app"
_STORE_HELP = (
    "APP is an import path such as tasks:app. Without it or --url, the command uses $BULLWORK_APP, "
    "or else $BULLWORK_URL, or else the file bullwork.db here."
)


class AppCommand(click.Command):
    """A command whose function gets `app`. It adds the optional first argument APP and the store's options.

    A SQLite file or a PostgreSQL schema that does not exist is an error, unless the command has `creates=True`.
    """

    def __init__(self, *args: Any, creates: bool = False, examples: Iterable[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._creates = creates
        self._app_argument = click.Argument(["target"], metavar="APP")
        self.params += [
            click.Option(["--url"], metavar="URL", help="The broker, in place of APP."),
            click.Option(["--namespace"], metavar="NAME", help="The namespace, in place of APP.  [default: bull]"),
            click.Option(["--results"], metavar="URL", help="The store of results, if it is not the broker."),
        ]
        lines = "".join(f"\n  {example}" for example in examples)
        self.epilog = "\n\n".join(filter(None, (_STORE_HELP, lines and f"\b\nExamples:{lines}", self.epilog)))

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[APP]", *(piece for each in self.params for piece in each.get_usage_pieces(ctx)), "[OPTIONS]"]

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        params = super().get_params(ctx)
        return [self._app_argument, *params] if ctx.meta.get(_TAKES_APP) else params

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if garbled := next((arg for arg in args if re.search("[\ud800-\udfff]", arg)), None):
            ctx.fail(f"Argument {args.index(garbled) + 1} is not UTF-8 text.")
        ctx.meta[_TAKES_APP] = self._starts_with_app(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        where = {name: ctx.params.pop(name, None) for name in ("target", "url", "namespace", "results")}
        with closing(open_app(**where)) as app, nullcontext() if self._creates else _existing_store(app):
            ctx.params["app"] = app
            return super().invoke(ctx)

    def _starts_with_app(self, args: list[str]) -> bool:
        """Click has no optional argument before others, so a first pass finds out whether APP is there."""
        options = [
            click.Option(each.opts + each.secondary_opts, is_flag=each.is_flag or each.count)
            for each in self.params
            if isinstance(each, click.Option)
        ]
        probe = click.Command(None, params=[*options, click.Argument(["words"], nargs=-1)], add_help_option=False)
        given = probe.make_context(None, list(args), resilient_parsing=True).params
        words: list[str] = list(given["words"] or ())
        if not words:
            return False
        first, arguments = words[0].strip(), [each for each in self.params if isinstance(each, click.Argument)]
        if re.match(r"[\w+]+://", first) and given["url"] is None:
            raise click.UsageError("Put --url before the broker's URL.")
        if len(words) > len(arguments) and all(each.nargs == 1 for each in arguments):
            return given["url"] is None or bool(_APP_SHAPE.fullmatch(first))
        if given["url"] is not None or not _APP_SHAPE.fullmatch(first):
            return False
        # An id or a name may contain a colon too. If taking the first word for the app would leave out a required
        # argument, the word is more likely to be that argument.
        others = sum(not word.lstrip().startswith("{") for word in words[1:])
        return others >= sum(each.required for each in arguments) or first.endswith(("app", ".py"))


def open_app(target: str | None, url: str | None, namespace: str | None, results: str | None) -> App:
    names_store = (url, namespace, results) != (None, None, None)
    if target is not None and names_store:
        raise InvalidOption(
            "An app has its own URL, namespace and results. Give the app or --url, --namespace and --results, not both."
        )
    if target is None and not names_store:
        target = os.environ.get("BULLWORK_APP", "").strip() or None
    if target is None:
        # As with an app, a module that the URL names may be in this folder.
        sys.path.append(os.getcwd())
        return App(url, namespace=namespace, results=results)
    from bullwork.loading import load_app
    from bullwork.support.importing import AppNotLoaded

    try:
        # What the app prints as it is imported must not get into a script's JSON.
        with redirect_stdout(sys.stderr):
            return load_app(target)
    except AppNotLoaded as error:
        if error.__cause__ is not None or "Did you mean" in str(error):
            raise
        raise AppNotLoaded(f"{error}\nTo work without an app, give the store's URL with --url.") from None


def queue_hint(app: App, name: str) -> str | None:
    return run_blocking(Admin(app).queue_hint(name))


def chosen_queues(app: App, name: str | None) -> list[str]:
    """The queue that was named. Without a name, every queue that a short search of the store finds."""
    if name is not None:
        return [existing_queue(app, name)]
    return run_blocking(Admin(app).queue_names(discover=True))


def existing_queue(app: App, name: str, advice: str = "") -> str:
    name = app.queue(name).name
    if (hint := queue_hint(app, name)) is not None:
        hint = hint or " `bullwork status` lists the queues."
        raise InvalidOption(f"There is no queue {name!r} in namespace {app.namespace!r}.{hint}{advice}")
    return name


def check_task_filter(app: App, name: str | None) -> None:
    """Call this when a filter by task has matched nothing. It tells the user if the name looks misspelt."""
    if name is not None and name.strip() not in app.tasks:
        known = app.tasks or {task for worker in app.workers() for task in worker.tasks}
        if name.strip() not in known and (hint := did_you_mean(name, known)):
            remark(f"No task is called {name!r}.{hint}")


def confirm(question: str, yes: bool) -> None:
    if not yes:
        try:
            agreed = click.confirm(printable(question), err=True)
        except click.Abort:
            remark("")
            agreed = False
        if not agreed:
            raise click.ClickException("Nothing was changed. Answer y, or give --yes.")


@contextmanager
def _existing_store(app: App) -> Iterator[None]:
    """Keeps a command from creating the store. A PostgreSQL schema that an operator created by accident would belong
    to the operator's role, and the application's role could not use it."""
    _require_files(app)
    schemas = app.backend.schemas
    for schema in schemas:
        schema.migrates_on_first_use = False
    try:
        yield
    finally:
        for schema in schemas:
            schema.migrates_on_first_use = True


def _require_files(app: App) -> None:
    url, _, results = app.connection
    for each in (url, results or ""):
        path = each.removeprefix("sqlite:///")
        if path != each and os.path.isabs(path) and not os.path.exists(path):
            raise InvalidOption(
                f"There is no SQLite file at {path}. The first job or worker creates it; to look at another "
                "store, give its app or --url."
            )
