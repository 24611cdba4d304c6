"""A Node process with one version of Bull, which tests drive with snippets of JavaScript."""

import asyncio
import json
import tempfile
from pathlib import Path

from tests.support.processes import Process
from tests.support.server_base import find_program
from tests.support.waiting import auntil

FOLDER = Path(__file__).parent
#: The names under which package.json installs each version.
PACKAGES = {"4.16.5": "bull", "3.29.3": "bull3", "1.1.3": "bull1"}


class Node(Process):
    def __init__(self, version):
        assert (FOLDER / "node_modules").is_dir(), "Bull is not installed: run scripts/test, which installs it"
        self.version = version
        self._folder = tempfile.TemporaryDirectory(prefix="bullwork-")
        self._socket = f"{self._folder.name}/node"
        super().__init__(find_program("node"), "driver.js", PACKAGES[version], self._socket, cwd=FOLDER)
        self.wait_for_output("listening")

    async def __call__(self, code, **values):
        """Runs the body of an async function, which sees `values` and the `scope` of driver.js."""
        async with asyncio.timeout(45):
            reader, writer = await asyncio.open_unix_connection(self._socket)
            try:
                writer.write(json.dumps({"code": code, "values": values}).encode() + b"\n")
                reply = json.loads(await reader.read())
            finally:
                writer.close()
        assert "error" not in reply, reply["error"]
        return reply.get("value")

    async def begin(self, server, namespace, queue="default", **options):
        """Opens the queue that snippets know as `q`."""
        self.options = {"prefix": namespace, "redis": {"host": "127.0.0.1", "port": server.port}, **options}
        await self("begin(name, options)", name=queue, options=self.options)

    async def add(self, data, name="work", **opts):
        return await self("return String((await q.add(name, data, opts)).id)", name=name, data=data, opts=opts)

    async def work(self, concurrency=1):
        await self("q.process('*', concurrency, work); await q.isReady()", concurrency=concurrency)

    async def report(self, id):
        return await self("return report(id)", id=id)

    async def counts(self):
        return await self("return q.getJobCounts()")

    async def starts(self):
        return await self("return seen")

    async def until_state(self, id, *states):
        async def reached():
            report = await self.report(id)
            return report and report["state"] in states and await self.report(id)

        return await auntil(reached, message=f"job {id} to be {states}")

    async def until_idle(self):
        """Two looks, since Bull's counts are not one snapshot in every version."""

        async def idle():
            looks = [await self.counts(), await self.counts()]
            return not any(counts[state] for counts in looks for state in ("waiting", "active", "delayed"))

        await auntil(idle)

    def close(self):
        super().close()
        self._folder.cleanup()
