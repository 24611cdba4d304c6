"""`bullwork dashboard`: serves the web dashboard."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, TYPE_CHECKING

import click

from bullwork import App, BullworkError, InvalidOption
from bullwork.admin import Admin
from bullwork.cli.common import AppCommand
from bullwork.cli.output import remark

if TYPE_CHECKING:
    from bullwork.dashboard.guard import Auth

PASSWORD_VARIABLE = "BULLWORK_DASHBOARD_PASSWORD"


@click.command(
    "dashboard",
    cls=AppCommand,
    creates=True,
    examples=[
        "bullwork dashboard tasks:app --port 5555",
        "bullwork dashboard --url redis://localhost --namespace shop --read-only",
        "bullwork dashboard tasks:app --host 0.0.0.0 --password-file secret.txt --allow-host jobs.example.com",
    ],
)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs a password.")
@click.option("-p", "--port", type=click.IntRange(0, 65535), default=5555, show_default=True, help="0 picks one.")
@click.option("--read-only", is_flag=True, help="Refuse every action.")
@click.option("--user", default="admin", show_default=True, help="The name that goes with the password.")
@click.option(
    "--password-file", type=click.File(encoding="utf-8-sig"), help=f"Holds the password. Or set ${PASSWORD_VARIABLE}."
)
@click.option("--behind-proxy", is_flag=True, help="A proxy on this machine authenticates every request.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="A host name to answer to. May be repeated.")
@click.option("--mask", multiple=True, metavar="WORD", help="Also mask arguments with this word in their name.")
def command(
    app: App,
    host: str,
    port: int,
    read_only: bool,
    user: str,
    password_file: IO[str] | None,
    behind_proxy: bool,
    allow_host: tuple[str, ...],
    mask: tuple[str, ...],
) -> None:
    """Serve the web dashboard, its JSON API and /metrics."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise BullworkError("The dashboard needs its extra. Install it with: pip install 'bullwork[dashboard]'")
    from bullwork.dashboard import Dashboard
    from bullwork.dashboard.server import Server

    host = host.strip().lower().strip("[]")
    password = _read_password(password_file) if password_file else os.environ.get(PASSWORD_VARIABLE)
    dashboard = Dashboard(
        app,
        auth=_auth(host, user, password, behind_proxy),
        allowed_hosts=[host, *_split(allow_host)],
        read_only=read_only,
        mask=_split(mask),
    )
    where = f"{Admin(app).label}, namespace {app.namespace!r}"
    server = Server(dashboard, host, port)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("bullwork.dashboard").setLevel(logging.INFO)
    remark(f"Dashboard{' (read-only)' if read_only else ''} for {where}: {server.url}")
    with suppress(KeyboardInterrupt):
        server.run()


def _read_password(file: IO[str]) -> str:
    try:
        password = file.read()
    except UnicodeDecodeError:
        raise InvalidOption(f"The password file {file.name!r} is not UTF-8 text. Save it as UTF-8.") from None
    if "\n" in password.strip():
        raise InvalidOption(f"The password file {file.name!r} has several lines. Leave only the password in it.")
    return password


def _auth(host: str, user: str, password: str | None, behind_proxy: bool) -> Auth:
    from bullwork.dashboard.guard import BasicAuth, is_loopback

    if password is not None:
        return BasicAuth(user, password.strip())
    if not is_loopback(host):
        raise InvalidOption(
            f"Other machines can reach {host!r}, so the dashboard needs a password there. "
            f"Set ${PASSWORD_VARIABLE} or give --password-file, or leave out --host."
        )
    return "upstream" if behind_proxy else "loopback"


def _split(values: tuple[str, ...]) -> list[str]:
    return [part for value in values for part in value.split(",")]
