"""Tasks to look at, and a dashboard on a real port."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

from bullwork import Backoff, current
from bullwork.dashboard import Dashboard
from bullwork.dashboard.server import Server
from tests.support.waiting import until


def declare_tasks(app):
    @app.task(name="add")
    async def add(x: int, y: int) -> int:
        return x + y

    @app.task(name="total")
    async def total(parts: list[int]) -> int:
        return sum(parts)

    @app.task(name="fail", backoff=Backoff.none())
    async def fail(message: str, kind: str = "ValueError") -> int:
        current().log(f"about to say {message}")
        raise {"ValueError": ValueError, "OSError": OSError}[kind](message)

    @app.task(name="echo", raw=True)
    async def echo(data):
        current().log(str(data))
        current().progress(data)
        return data

    @app.task(name="login", backoff=Backoff.none())
    async def login(user: str, password: str, works: bool = False) -> dict[str, str]:
        current().log(f"trying {password}")
        current().progress({"done": 1, "note": f"sent {password}"})
        if not works:
            raise PermissionError(f"{user} cannot use {password}")
        return {"used": password}

    @app.task(name="hang")
    async def hang() -> None:
        current().progress({"done": 3, "total": 4})
        await asyncio.Event().wait()

    return SimpleNamespace(add=add, total=total, fail=fail, echo=echo, login=login, hang=hang)


class Served:
    """Runs a dashboard, and any workers, on a loop of their own. `wrap` puts another ASGI app around it."""

    def __init__(self, app, wrap=None, **options):
        self.app = app
        dashboard = Dashboard(app, **{"auth": "loopback", **options})
        self._server = Server(dashboard, "127.0.0.1", 0)
        self._server.config.app = wrap(dashboard) if wrap else dashboard
        self.url = self._server.url
        self._workers = []
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()
        until(lambda: self._server.started, interval=0.002)

    async def _serve(self):
        self._loop = asyncio.get_running_loop()
        await self._server.serve()

    def start_worker(self, **options):
        worker = self.app.worker(**{"concurrency": 8, **options})
        self._workers.append((worker, asyncio.run_coroutine_threadsafe(worker.run(), self._loop)))
        until(lambda: any(each.id == worker.settings.id for each in self.app.workers()))
        return worker

    def drain(self, **options):
        """Runs what is due, and leaves no worker behind."""
        worker = self.app.worker(**{"concurrency": 50, "burst": True, **options})
        asyncio.run_coroutine_threadsafe(worker.run(), self._loop).result(60)

    def close(self):
        while self._workers:
            worker, running = self._workers.pop()
            asyncio.run_coroutine_threadsafe(worker.stop(timeout=0), self._loop).result(30)
            running.result(30)
        self._server.should_exit = True
        self._thread.join(30)


@contextlib.contextmanager
def serving():
    """Gives a function that makes a `Served`, and closes them all afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(Served(*args, **options)))
