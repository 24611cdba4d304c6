from __future__ import annotations

from contextlib import suppress
from typing import Any

from django.apps import AppConfig
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import connections, router
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_migrate

from bullwork.brokers import open_backend
from bullwork.errors import BullworkError
from bullwork.integrations.django import database
from bullwork.integrations.django.app import apps_in, follow_settings
from bullwork.integrations.django.under_test import is_testing
from bullwork.support.bridge import run_blocking


class BullworkConfig(AppConfig):
    name = "bullwork.integrations.django"
    label = "bullwork"

    def ready(self) -> None:
        follow_settings()
        pre_migrate.connect(_make_tables, self)
        connection_created.connect(_wait_for_sqlites_lock)


def _make_tables(using: str, **_: object) -> None:
    """The tables record their own version, so they need no migration files. A data migration can already enqueue."""
    if not (apps := apps_in(using)) or not router.allow_migrate(using, BullworkConfig.label):
        return
    # A test's jobs are in memory, but on PostgreSQL the project's triggers may call bullwork's SQL function.
    if is_testing() and connections[using].vendor == "sqlite":
        return
    backend = open_backend(database.url_of(using), apps[0].namespace)
    try:
        run_blocking(backend.migrate())
    except BullworkError as error:
        raise CommandError(str(error)) from error
    finally:
        run_blocking(backend.broker.close())


def _wait_for_sqlites_lock(connection: Any, **_: object) -> None:
    """Django's defaults assume that little else writes to the file."""
    if connection.vendor != "sqlite" or is_testing():
        return
    with suppress(ImproperlyConfigured):
        if apps_in(connection.alias):
            # A deferred transaction that reads and then writes fails at once if a worker has written in between.
            connection.transaction_mode = connection.transaction_mode or "IMMEDIATE"
            options = connection.settings_dict["OPTIONS"]
            if "timeout" not in options and "busy_timeout" not in options.get("init_command", "").lower():
                connection.connection.execute("PRAGMA busy_timeout = 30000")
