"""Joins the features to a worker, which knows none of them by name."""

from __future__ import annotations

from collections.abc import Mapping

from bullwork.brokers.contracts import Feature
from bullwork.client.runtime import Runtime
from bullwork.durable.service import RevokeChildren
from bullwork.limits.limiter import Limits
from bullwork.limits.rekeying import Rekeying
from bullwork.schedule.definition import Schedule
from bullwork.schedule.service import Scheduler
from bullwork.stats.recorder import Stats
from bullwork.worker.contracts import Part
from bullwork.worker.controls import Controls
from bullwork.worker.worker import Worker
from bullwork.workflow.service import FollowUps


def add_features(worker: Worker, app: Runtime, schedules: Mapping[str, Schedule]) -> None:
    """Adds a function for each feature. The worker calls these as it starts.

    Each raises Unsupported if a task needs a feature that the set-up lacks. It returns the feature's part of the
    worker, or None if there is nothing for the worker to run.
    """

    def bull_limiter(controls: Controls) -> None:
        if "bull_limiter" in controls.settings.broker_options:
            app.backend.require(Feature.BULL, "Bull's limiter")

    def limits(controls: Controls) -> Part | None:
        for task in app.tasks.values():
            if task.options.is_limited:
                app.backend.need_ledger(f"The limit on {task.name}")
        if app.backend.ledger is None:
            return None
        return Limits(app.backend, app.tasks, controls)

    def keys(controls: Controls) -> Part | None:
        for task in app.tasks.values():
            if task.options.fair_key:
                app.backend.require(Feature.FAIR_KEYS, f"The fair_key of {task.name}")
            if task.options.order_key:
                app.backend.require(Feature.ORDER_KEYS, f"The order_key of {task.name}")
        return None if app.backend.keys is None else Rekeying(app.backend, app.backend.keys, app.tasks, controls)

    def stats(controls: Controls) -> Part:
        return Stats(worker, app.tasks, app.backend)

    def workflows(controls: Controls) -> Part | None:
        for task in app.tasks.values():
            if task.options.on_error:
                app.backend.need_ledger(f"The on_error of {task.name}")
                task.error_handlers(None)
        if app.backend.ledger is None:
            return None
        return FollowUps(app, controls.settings.queues, burst=controls.settings.burst, is_stopping=controls.is_stopping)

    def durable(controls: Controls) -> Part | None:
        if (task := next((task for task in app.tasks.values() if task.options.durable), None)) is None:
            return None
        app.backend.need_jobs(f"The durable task {task.name}")
        return RevokeChildren(app)

    def scheduler(controls: Controls) -> Part | None:
        if controls.settings.burst or (app.backend.ledger is None and not schedules):
            return None
        return Scheduler(app, schedules, controls.is_stopping)

    worker.extensions += [bull_limiter, limits, keys, stats, workflows, durable, scheduler]
