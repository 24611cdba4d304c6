import sys

import httpx
import pytest

from tests.support.ports import free_port
from tests.support.processes import ROOT, Process, WorkerProcess
from tests.support.waiting import until
from tests.transactions import users


@pytest.mark.parametrize("kind", users.ONE_FOR_EACH_DATABASE)
def test_the_fastapi_and_sqlalchemy_shop(make_app, url, tmp_path):
    port, database = free_port(), {} if url.startswith("sqlite") else {"DATABASE_URL": url}
    where = {"cwd": tmp_path, "env": {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'examples'}", **database}}
    with (
        Process(sys.executable, "-m", "uvicorn", "fastapi_sqlalchemy:api", "--port", port, **where) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        server.wait_for_output("Uvicorn running", 60)
        replies = [http.post("/orders", json={"item": "teapot", "quantity": count}) for count in (11, 8, 3)]
        assert [reply.status_code for reply in replies] == [409, 201, 409]
        [job] = make_app(url, namespace=None).queue().jobs("pending")
        assert job.data == {"order_id": replies[1].json()["id"]}
        with WorkerProcess("fastapi_sqlalchemy:jobs", **where):
            until(lambda: http.get(replies[1].headers["location"]).json()["confirmed"], 60)
