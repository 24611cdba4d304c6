"""A web dashboard and JSON API, as an ASGI app that mounts under any path."""

from __future__ import annotations

from importlib.util import find_spec

if find_spec("starlette") is None:
    raise ModuleNotFoundError("The dashboard needs its extra: pip install 'bullwork[dashboard]'", name="starlette")

from bullwork.dashboard.application import Dashboard
from bullwork.dashboard.guard import BasicAuth

__all__ = ["BasicAuth", "Dashboard"]
