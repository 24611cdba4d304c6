import os
import sys
from pathlib import Path

from tests.interop.node import FOLDER
from tests.support.processes import ROOT, Process
from tests.support.servers import RedisServer


def test_the_example_prints_what_its_readme_says():
    example = ROOT / "examples" / "node-bull"
    promised = (example / "README.md").read_text().split("```text\n")[1].split("```")[0].splitlines()
    env = {"NODE_PATH": FOLDER / "node_modules", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with RedisServer() as server, Process(example / "run", env=env | {"REDIS_URL": server.url}) as run:
        assert run.wait(60) == 0
        assert [line for line in run.output.splitlines() if line in promised] == promised
