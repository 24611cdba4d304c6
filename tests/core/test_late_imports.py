"""Parts of bullwork are imported on first use, and by then the installed files may have changed."""

import ast
import inspect
import subprocess
import sys

from bullwork import App


def test_a_worker_loads_at_its_start_all_that_its_app_may_import():
    """A deploy may replace or delete the installed files before the worker's first durable job, for example."""
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(App))) if isinstance(node, ast.ImportFrom)]
    program = [
        "import sys, bullwork",
        "app = bullwork.App('memory://')",
        "app.task(name='t')(lambda: 1)",
        "bullwork.Worker(app)",
        "before = set(sys.modules)",
        *map(ast.unparse, imports),
        "for name in bullwork.__all__: getattr(bullwork, name)",
        "print(*set(sys.modules) - before)",
    ]
    assert imports
    assert subprocess.check_output([sys.executable, "-c", "\n".join(program)], text=True).split() == []
