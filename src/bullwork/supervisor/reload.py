"""Notices changes to the app's source, for `--reload`."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import watchfiles


@asynccontextmanager
async def watching(target: str, on_change: Callable[[str], None]) -> AsyncIterator[None]:
    """Watches the Python files under the current folder, and beside the app if it is a file elsewhere."""
    folders = [Path.cwd()]
    file = Path(target.partition(":")[0].strip()).expanduser().resolve()
    if file.is_file() and not file.is_relative_to(folders[0]):
        folders.append(file.parent)
    done = asyncio.Event()

    async def watch() -> None:
        python = watchfiles.PythonFilter()
        async for changes in watchfiles.awatch(
            *folders, watch_filter=python, stop_event=done, ignore_permission_denied=True
        ):
            on_change(min(path for _, path in changes))

    # It reports each change, even those that the filter then drops.
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    watcher = asyncio.create_task(watch())
    watcher.add_done_callback(_report_failure)
    try:
        yield
    finally:
        done.set()
        await asyncio.wait([watcher])


def _report_failure(watcher: asyncio.Task[None]) -> None:
    if not watcher.cancelled() and (error := watcher.exception()):
        logging.getLogger("bullwork.supervisor").error("Cannot watch the source, so nothing will reload: %s", error)
