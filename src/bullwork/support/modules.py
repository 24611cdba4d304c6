"""The names by which other processes import this one's modules."""

import os
import sys


def importable_name(module_name: str) -> str:
    """The name under which a worker imports the module, also when it is running as a script."""
    if module_name not in ("__main__", "__mp_main__"):
        return module_name
    module = sys.modules[module_name]
    if module.__spec__ is not None:
        return module.__spec__.name
    if not getattr(module, "__file__", None):
        return "__main__"
    # Not pathlib, which would add a twentieth to the time that importing bullwork takes.
    folder, name = os.path.split(os.path.splitext(os.path.abspath(str(module.__file__)))[0])
    while os.path.basename(folder) and os.path.exists(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    return name
