"""Prints each of bullwork's dependencies, extras included, pinned to the lowest version that it declares."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
extras = [requirement for extra in project["optional-dependencies"].values() for requirement in extra]
for requirement in [*project["dependencies"], *extras]:
    if not requirement.startswith("bullwork["):
        pinned, found = re.subn(r">=([\d.]+)[^;]*", r"==\1", requirement, count=1)
        if not found:
            raise SystemExit(f"pyproject.toml gives no lower bound for {requirement!r}.")
        print(pinned)
