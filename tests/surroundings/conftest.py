import shutil
from pathlib import Path

import pytest

from bullwork import App
from tests.support.processes import WorkerProcess


@pytest.fixture(scope="module")
def site(request, tmp_path_factory):
    """`bullwork worker` on the file that the test module names as TASKS, and an app to send it jobs."""
    folder = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).with_name(request.module.TASKS), folder / "tasks.py")
    url = f"sqlite:///{folder / 'bullwork.db'}"
    app = App(url)
    with WorkerProcess(
        "tasks:app", cwd=folder, env={"BULLWORK_URL": url, **getattr(request.module, "ENV", {})}
    ) as worker:
        worker.wait_for_output("is ready", 60)
        app.folder = folder
        yield app
        print(worker.output)
    app.close()
