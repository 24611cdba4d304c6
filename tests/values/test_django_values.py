import subprocess
from pathlib import Path

from tests.support.processes import ROOT


def test_the_django_backend_keeps_values_and_checks_calls(tmp_path):
    command = [ROOT / ".venv-django/bin/python", Path(__file__).with_name("django_script.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
