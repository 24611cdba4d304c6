"""Runs the Python examples of one page, in order and in one namespace, in the current folder.

A block that starts with `# name.py` is also written to that file, and the namespace answers to that module's name
from then on. While a block that waits for a result runs, a real worker serves `app`. A block after
`<!-- not run: reason -->` is only compiled. `redis://localhost` stands for the test's own server, and every other
network address is refused, so an example can never touch a developer's services.
"""

import argparse
import ast
import asyncio
import inspect
import re
import sys
import threading
import types
from pathlib import Path

import bullwork
from tests.docs.pages import blocks
from tests.support.waiting import until

WAITS = re.compile(r"\.(a?get(_many)?|watch)\(")
LOCAL_REDIS = re.compile(r"redis://(localhost|127\.0\.0\.1)(:6379)?(?![\w:.])")
FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


class WorkerThread:
    """A worker for the page's current `app`, replaced when that or its tasks change."""

    def __init__(self):
        self._serving = None

    def serve(self, app, named_queues):
        if not isinstance(app, bullwork.App):
            return
        routed = (app.route(task.name) or task.options.queue for task in app.tasks.values())
        queues = list(dict.fromkeys(filter(None, (app.default_queue, *routed, *named_queues))))
        if self._serving != (app, app.tasks, queues):
            self.stop()
            self._serving = app, dict(app.tasks), queues
            self._worker = app.worker(queues=queues, concurrency=8)
            self._thread = threading.Thread(target=asyncio.run, args=(self._run(),), daemon=True)
            self._thread.start()
            until(lambda: self._worker.is_running or not self._thread.is_alive())
            assert self._worker.is_running, "The worker for this example did not start."

    def stop(self):
        if self._serving is not None and self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._worker.stop(timeout=2), self._loop)
            self._thread.join(30)
        self._serving = None

    async def _run(self):
        self._loop = asyncio.get_running_loop()
        await self._worker.run()


def allow_only(port):
    def check(event, args):
        if event == "socket.connect":
            address = args[1]
        elif event == "socket.getaddrinfo":
            address = args[:2]
        else:
            return
        if address != ("127.0.0.1", port):
            raise RuntimeError(f"An example reached for {address}. Use SQLite, memory:// or redis://localhost.")

    sys.addaudithook(check)


def run(page, chosen, redis_port, worker):
    module = sys.modules["tasks"] = types.ModuleType("tasks")
    sys.path.insert(0, str(Path.cwd()))
    with asyncio.Runner() as runner:
        for block in chosen:
            code = LOCAL_REDIS.sub(f"redis://127.0.0.1:{redis_port}", block.code)
            # The padding makes a traceback point at the page's own lines.
            tree = compile("\n" * (block.line - 1) + code, page, "exec", FLAGS | ast.PyCF_ONLY_AST)
            if not block.runs:
                continue
            if block.file_name:
                file = Path(block.file_name).absolute()
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(code, "utf-8")
                module.__name__, module.__file__ = block.file_name.removesuffix(".py").replace("/", "."), str(file)
                sys.modules[module.__name__] = module
            waits = False
            for statement in tree.body:
                waits = waits or WAITS.search(ast.unparse(statement))
                if worker and waits and not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                    worker.serve(getattr(module, "app", None), re.findall(r'queue="(\w+)"', code))
                result = eval(compile(ast.Module([statement], []), page, "exec", FLAGS), vars(module))
                if inspect.iscoroutine(result):
                    runner.run(result)
            if worker:
                worker.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--redis-port", type=int)
    parser.add_argument("--section", type=int, help="only this section, for which the caller runs a worker")
    args = parser.parse_args()
    allow_only(args.redis_port)
    chosen = [block for block in blocks(args.page, {"python"}) if args.section in (None, block.section)]
    run(args.page, chosen, args.redis_port, WorkerThread() if args.section is None else None)
