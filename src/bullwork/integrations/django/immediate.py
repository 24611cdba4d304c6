"""Under `ImmediateBackend`, a real worker runs each job before its enqueue returns, in the caller's transaction."""

from __future__ import annotations

import contextvars
import dataclasses
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from asgiref.sync import async_to_sync, sync_to_async

from bullwork.app import App
from bullwork.brokers.contracts import Backend, Feature
from bullwork.errors import Unsupported
from bullwork.integrations.django.configuration import BACKEND, require_setting
from bullwork.integrations.django.under_test import is_testing
from bullwork.model.context import running_job
from bullwork.model.message import Message
from bullwork.support.bridge import is_blocking, is_on_a_loop
from bullwork.worker.django_sharing import run_sharing

_MOST_RUNS = 100_000

_is_running = contextvars.ContextVar("bullwork.django_immediate", default=False)


def run_jobs_at_once(app: App, backend: Backend) -> Backend:
    """Returns the backend, changed so that each enqueue also runs its jobs."""
    store = backend.broker.enqueue
    # Otherwise one thread could run another's job, and in the wrong transaction.
    one_caller = threading.Lock()

    async def store_and_run(messages: Sequence[Message]) -> Mapping[str, str]:
        from bullwork.testing.drain import Drain

        existing = await store(messages)
        token = _is_running.set(True)
        try:
            await run_sharing(Drain(app, None, 1, _MOST_RUNS).run)
        finally:
            _is_running.reset(token)
        return existing

    def in_callers_thread(messages: Sequence[Message]) -> Mapping[str, str]:
        with one_caller:
            return async_to_sync(store_and_run, force_new_loop=True)(messages)

    async def enqueue(messages: Sequence[Message]) -> Mapping[str, str]:
        if not is_testing():
            require_setting()
        is_the_workers_own = _is_running.get() and running_job.get() is None
        if not is_the_workers_own and any(message.eta for message in messages):
            raise Unsupported(
                f'ImmediateBackend cannot run {messages[0].task} later. Set the BACKEND in TASKS to "{BACKEND}".'
            )
        if _is_running.get():
            return await store(messages)  # It runs after the current job.
        if not is_blocking():
            return await sync_to_async(in_callers_thread)(messages)
        if is_on_a_loop():
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(in_callers_thread, messages).result()
        return in_callers_thread(messages)

    backend.broker.enqueue = enqueue  # type: ignore[method-assign]
    # With effects, a workflow's jobs would be stored without passing through `enqueue`.
    return dataclasses.replace(backend, features=backend.features - {Feature.EFFECTS})
