"""Keeps a report of undocumented functions up to date, for each Python package in a folder.

- A schedule scans the folder, and never overlaps its last scan.
- Deduplication lets a package be audited once for each version of its files, however often it is scanned.
- An audit is a chord: a job for each file, and then one that writes the report.
- A limit for each package keeps a large one from taking every slot.

`python examples/pipeline.py` audits the standard library once, and sums up each report. To keep watching:
`PIPELINE_SOURCE=src PIPELINE_REPORTS=reports bullwork worker examples.pipeline:app -c 8`
"""

import ast
import asyncio
import hashlib
import os
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bullwork import App, chord

SOURCE = Path(os.environ.get("PIPELINE_SOURCE") or sysconfig.get_path("stdlib"))
NOT_LIBRARIES = {"test", "idlelib", "lib2to3"}

app = App("memory://" if __name__ == "__main__" else None)


@dataclass
class Findings:
    file: str
    functions: int
    undocumented: list[str]
    problem: str | None = None


@app.task
def scan() -> list[str]:
    """Returns the id of each package's audit, new or not."""
    packages = sorted({path.parent.name for path in SOURCE.glob("*/__init__.py")} - NOT_LIBRARIES)
    return [audit.using(dedupe_key=version_of(each), dedupe_window=3600).delay(each).id for each in packages]


@app.task
def audit(package: str) -> str:
    """Returns the id of the workflow. Waiting for it here would hold a slot that its steps need."""
    members = [examine.s(package, str(path.relative_to(SOURCE))) for path in files_of(package)]
    return chord(members, report.s(package)).delay().id


@app.task(max_concurrency=2, limit_key="package", retries=2, retry_on=OSError)
def examine(package: str, file: str) -> Findings:
    try:
        tree = ast.parse((SOURCE / file).read_bytes())
    except (SyntaxError, ValueError) as error:
        return Findings(file, 0, [], f"not valid Python: {error}")
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    public = [node for node in functions if not node.name.startswith("_")]
    return Findings(
        file, len(public), [f"{node.lineno}: {node.name}" for node in public if not ast.get_docstring(node)]
    )


@app.task
def report(findings: list[Findings], package: str) -> str:
    """Returns the report's first line."""
    missing = [f"{each.file}:{function}" for each in findings for function in each.undocumented]
    problems = [f"{each.file}: {each.problem}" for each in findings if each.problem]
    total = sum(each.functions for each in findings)
    summary = f"{package}: {total - len(missing)} of {total} public functions documented, in {len(findings)} files"
    folder = Path(os.environ.get("PIPELINE_REPORTS", "reports"))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{package}.txt").write_text("\n".join([summary, *problems, *missing, ""]), "utf-8")
    return summary


app.schedule("scan", scan.s(), every=2, overlap=False)


def files_of(package: str) -> list[Path]:
    return sorted((SOURCE / package).rglob("*.py"))


def version_of(package: str) -> str:
    stamps = [(str(path), path.stat().st_mtime_ns) for path in files_of(package)]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


async def main() -> None:
    worker = app.worker(concurrency=8)
    running = asyncio.create_task(worker.run())
    try:
        print(f"Waiting for the schedule to scan {SOURCE}")
        while (scan_id := (await app.aschedules())[0].last_id) is None:
            await asyncio.sleep(0.1)
        for audit_id in await app.job(scan_id).aget():
            print(await app.workflow(await app.job(audit_id).aget()).aget())
    finally:
        await worker.stop()
        await running


if __name__ == "__main__":
    if not any(SOURCE.glob("*/__init__.py")):
        sys.exit(f"There is no Python package in {SOURCE}. Set PIPELINE_SOURCE to the folder above one.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("PIPELINE_REPORTS", scratch)
        asyncio.run(main())
