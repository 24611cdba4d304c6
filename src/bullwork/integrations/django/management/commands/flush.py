"""`manage.py flush` also deletes the jobs in the database, which would otherwise run against rows that are gone."""

from __future__ import annotations

from typing import Any

from django.core.management.commands import flush
from django.db.models.signals import post_migrate

from bullwork.integrations.django.app import apps_in
from bullwork.integrations.django.under_test import is_testing


class Command(flush.Command):
    def handle(self, **options: Any) -> None:
        self._is_confirmed = not options["interactive"]
        # The signal alone is no proof of a flush, since data migrations send it too, to make permissions.
        post_migrate.connect(self._confirm)
        try:
            super().handle(**options)
        finally:
            post_migrate.disconnect(self._confirm)
        if self._is_confirmed and not is_testing():
            for app in apps_in(options["database"]):
                # Purging a job enqueues its `on_error` handlers.
                while sum([queue.purge() for queue in app.queues()]):
                    pass
                app.delete_dead_letters()

    def _confirm(self, **_: object) -> None:
        self._is_confirmed = True
