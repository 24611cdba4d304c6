"""The tutorial works for someone who saves its files and types its commands."""

import contextlib
import os
import re
import sys
from pathlib import Path

import httpx

from bullwork import App
from tests.docs.pages import SHELLS, TUTORIAL, blocks
from tests.support.processes import Process

ENV = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONUNBUFFERED": "1",
    "BULLWORK_URL": None,
    "BULLWORK_APP": None,
}


def test_the_tutorial_works_as_typed(tmp_path):
    for block in blocks(TUTORIAL, {"python"}):
        with (tmp_path / block.file_name).open("a", encoding="utf-8") as file:
            file.write(block.code)
    with contextlib.ExitStack() as stack:

        def start(command):
            return stack.enter_context(Process("sh", "-c", command, cwd=tmp_path, env=ENV))

        for block in blocks(TUTORIAL, SHELLS):
            command, *printed = block.code.removeprefix("$ ").splitlines()
            if not block.runs:
                continue
            if command.startswith("bullwork worker"):
                worker = start(command)
                worker.wait_until((tmp_path / "bullwork.db").exists, "its database", 60)
            elif command.startswith("bullwork dashboard"):
                dashboard = start(f"{command} --port 0")
            else:
                process = start(command)
                assert process.wait(90) == 0, process.output
                assert set(printed) <= set(process.output.splitlines())

        app = App(f"sqlite:///{tmp_path}/bullwork.db")
        stack.callback(app.close)
        worker.wait_until(lambda: any(each.last_state == "success" for each in app.schedules()), "a scheduled run", 60)
        [charge] = [job for job in app.queue().jobs("success") if job.task == "tasks.charge"]
        url = dashboard.wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+/", dashboard.output), "its address", 60)
        shown = httpx.get(f"{url[0]}api/job", params={"id": charge.id}, timeout=60, trust_env=False)
        assert shown.json()["retries"] == 2
        assert "the payment service is down" in shown.text
