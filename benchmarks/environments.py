"""An environment of its own for each library, under .cache/, made once."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.catalog import ROOT, Peer

CACHE = ROOT / ".cache" / "benchmarks"
ADAPTERS = ROOT / "benchmarks" / "adapters"


def find_python() -> str:
    """One interpreter for every library. blitzq and ardiq need 3.12."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [
        sys.executable,
        *filter(None, (shutil.which(f"python3.{minor}") for minor in (14, 13, 12))),
        *sorted(map(str, pyenv.glob("versions/3.1[2-9]*/bin/python")), reverse=True),
    ]
    for candidate in candidates:
        probe = [candidate, "-c", "import sys; sys.exit(sys.version_info < (3, 12))"]
        if subprocess.run(probe, capture_output=True).returncode == 0:
            return candidate
    return "3.13"  # uv downloads it


class Environment:
    def __init__(self, peer: Peer, python: str):
        self.peer = peer
        recipe = [*peer.packages, "" if peer.is_node else python]
        if peer.name == "bullwork":
            recipe.append((ROOT / "pyproject.toml").read_text())
        self.folder = CACHE / f"{peer.name}-{hashlib.sha256(str(recipe).encode()).hexdigest()[:10]}"
        self.python = self.folder / "bin" / "python"
        # Written last, so that an interrupted install is done again.
        record = self.folder / "versions.json"
        if not record.exists():
            print(f"Installing {peer.label}", file=sys.stderr)
            shutil.rmtree(self.folder, ignore_errors=True)
            record.write_text(json.dumps(self._npm_install() if peer.is_node else self._uv_install(python)))
        self.versions: dict[str, str] = json.loads(record.read_text())

    @property
    def variables(self) -> dict[str, str]:
        return {"NODE_PATH": str(self.folder / "node_modules"), "PYTHONPATH": str(ADAPTERS)}

    @property
    def producer_command(self) -> list:
        if self.peer.is_node:
            return ["node", ADAPTERS / "driver.js", self.peer.adapter]
        return [self.python, ADAPTERS / "driver.py", self.peer.adapter]

    @property
    def worker_command(self) -> list:
        if self.peer.is_node:
            return [*self.producer_command, "work"]
        return [self.python, "-c", f"from {self.peer.adapter} import work; work()"]

    def _uv_install(self, python):
        uv = (_find_uv(), "--quiet")
        _run(*uv, "venv", "--python", python, self.folder)
        _run(*uv, "pip", "install", "--compile-bytecode", "--python", self.python, *self.peer.packages)
        listing = _run(*uv[:-1], "pip", "list", "--format", "json", "--python", self.python)
        versions = {package["name"]: package["version"] for package in json.loads(listing)}
        return {**versions, "runtime": _run(self.python, "--version").strip()}

    def _npm_install(self):
        self.folder.mkdir(parents=True)
        _run("npm", "install", "--prefix", self.folder, "--no-audit", "--no-fund", *self.peer.packages)
        versions = dict(package.split("@") for package in self.peer.packages)
        return {**versions, "runtime": f"Node {_run('node', '--version').strip().lstrip('v')}"}


def _find_uv() -> Path:
    uv = CACHE / "uv" / "bin" / "uv"
    if not uv.exists():
        _run(sys.executable, "-m", "pip", "install", "--upgrade", "--target", CACHE / "uv", "uv")
    return uv


def _run(*command) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout
