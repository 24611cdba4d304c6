"""Lets a package export names from its modules without importing those until the names are used.

That saves time, and it is also needed for any package that threads may first import at the same moment. If the
package's `__init__` imports a module that in turn imports from the package, two such threads can each wait for the
other. Python then gives one of them a half-made module, and it fails with an ImportError.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence


def on_first_use(package: str, names_by_module: Mapping[str, Sequence[str]]) -> Callable[[str], object]:
    """Returns the package's `__getattr__`. Hide that from type checkers, which would then accept any misspelt name."""

    def get(name: str) -> object:
        for module, names in names_by_module.items():
            if name in names:
                value = getattr(importlib.import_module(f"{package}.{module}"), name)
                setattr(sys.modules[package], name, value)
                return value
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
