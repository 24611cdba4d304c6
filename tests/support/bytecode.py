import compileall
from pathlib import Path

import pytest

import bullwork


@pytest.fixture(scope="session", autouse=True)
def compiled_package():
    """Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the whole package again."""
    compileall.compile_dir(Path(bullwork.__file__).parent, quiet=1)
