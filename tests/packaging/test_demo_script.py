"""scripts/demo, in a fresh copy of the checkout."""

import re
import shutil

from tests.support.processes import ROOT, Process


def test_it_sets_itself_up_and_measures_a_folder(tmp_path):
    checkout = tmp_path / "a checkout"
    for name in ("src", "scripts", "examples"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__", "node_modules"))
    for name in ("pyproject.toml", "requirements-dev.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "three").write_text("a\nb\nc\n")
    for sets_up in (True, False):
        with Process(checkout / "scripts" / "demo", "notes", cwd=tmp_path, env={"PYTHONPATH": None}) as demo:
            assert demo.wait(170) == 0, demo.output
        assert re.search(r"^Files +1\nLines +3$", demo.output, re.MULTILINE)
        assert ("Installing into .venv" in demo.output) == sets_up
