"""Most tests run the command in this process, which is quick. `run_cli` is for what needs a real one."""

import asyncio
import contextlib
import io
import json
import shutil
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from bullwork.cli import main
from tests.support.waiting import until


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def store(request, tmp_path):
    """SQLite, unless parametrised indirectly with "redis"."""
    if getattr(request, "param", None) == "redis":
        return request.getfixturevalue("redis_server").url
    return f"sqlite:///{tmp_path}/jobs.db"


@pytest.fixture
def shop(store, namespace, tmp_path, monkeypatch):
    """The module shop.py, in the current folder and on this test's store."""
    shutil.copy(Path(__file__).with_name("shop.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("BULLWORK_URL", store)
    monkeypatch.setenv("SHOP_NAMESPACE", namespace)
    import shop

    yield shop
    shop.app.close()
    del sys.modules["shop"]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, input=None):
        """Standard input is a real file, or without `input` the null device."""
        source = Path("/dev/null") if input is None else tmp_path / "stdin"
        if input is not None:
            source.write_bytes(input.encode() if isinstance(input, str) else input)
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with source.open() as stdin, monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            for name, stream in (("stdin", stdin), ("stdout", out), ("stderr", err)):
                patch.setattr(sys, name, stream)
            main(list(map(str, args)), prog_name="bullwork")
        return Result(ended.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())

    return run


@pytest.fixture
def drain(shop):
    return lambda: asyncio.run(shop.app.worker(queues=["default", "emails"], burst=True).run())


@pytest.fixture
def worker(shop, store, make_app):
    """A live worker. It has its own App, since each command closes the one it used."""
    app = make_app(store)
    app.tasks.update(shop.app.tasks)
    worker = app.worker(queues=["default", "emails"], id="w1", concurrency=4)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_until_complete, args=(worker.run(),), daemon=True)
        thread.start()
        until(lambda: worker.is_running and app.workers())
        yield worker
        asyncio.run_coroutine_threadsafe(worker.stop(timeout=1), loop)
        thread.join(30)
        loop.run_until_complete(loop.shutdown_asyncgens())
