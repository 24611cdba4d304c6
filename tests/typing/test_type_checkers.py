import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.processes import ROOT

USAGE = Path(__file__).with_name("usage.py")
WRONG = {number for number, line in enumerate(USAGE.read_text().splitlines(), 1) if line.endswith("  # wrong")}


@pytest.fixture
def run(tmp_path):
    """Runs a checker in a folder of its own, so that it meets bullwork as an installed package."""
    shutil.copy(USAGE, tmp_path)
    return lambda *command: subprocess.run([*command, "usage.py"], cwd=tmp_path, capture_output=True, text=True).stdout


def test_mypy(run):
    output = run(sys.executable, "-m", "mypy", "--strict", "--output=json", f"--cache-dir={ROOT / '.cache/typing'}")
    findings = [json.loads(line) for line in output.splitlines()]
    assert {each["line"] for each in findings if each["severity"] == "error"} == WRONG, output


def test_pyright(run):
    # The package's own launcher goes online, to look for a newer version and for Node.
    script = Path(find_spec("pyright").origin).with_name("dist") / "index.js"
    output = run("node", script, "--outputjson", "--pythonpath", sys.executable)
    findings = json.loads(output)["generalDiagnostics"]
    assert {each["range"]["start"]["line"] + 1 for each in findings if each["severity"] == "error"} == WRONG, output
