import subprocess
import sys
from pathlib import Path

import pytest

from tests.transactions import users


@pytest.mark.parametrize("kind", users.ONE_FOR_EACH_DATABASE)
def test_commit_rollback_and_savepoints(url):
    command = [sys.executable, Path(__file__).with_name("django_script.py"), url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
