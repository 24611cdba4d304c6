"""`manage.py bullwork_worker`: `bullwork worker`, pointed at this project."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from bullwork.cli import main
from bullwork.integrations.django.app import get_app
from bullwork.integrations.django.under_test import is_testing


class Command(BaseCommand):
    help = "Runs the project's tasks. Takes --backend ALIAS, and every option of `bullwork worker`."

    def run_from_argv(self, argv: list[str]) -> None:
        # The worker's options are click's to parse. Django has already acted on --settings and --pythonpath.
        super().run_from_argv([*argv[:2], "--", *argv[2:]])

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs="*", metavar="OPTION")

    def handle(self, *args: str, **_: Any) -> None:
        parser = argparse.ArgumentParser("bullwork_worker", add_help=False, allow_abbrev=False)
        parser.add_argument("--backend", default="default")
        parser.add_argument("-q", "--queues", "--queue", action="append")
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        ours, rest = parser.parse_known_args([arg for arg in args if arg != "--"])
        try:
            configuration = get_app(ours.backend).configuration
            configuration.require_stored_jobs()
        except ImproperlyConfigured as error:
            raise CommandError(error) from None
        if configuration.database and is_testing():
            raise CommandError(
                "A worker's processes would use the real database, not the test's. "
                "Enqueue inside `with Sandbox(get_app()) as sandbox:`, and run the jobs with sandbox.drain()."
            )
        if queues := ours.queues or configuration.queues:
            rest += ["--queues", ",".join(queues)]
        # Worker processes start afresh, and must find the project as manage.py did.
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        os.environ["BULLWORK_DJANGO_BACKEND"] = ours.backend
        connections.close_all()
        main(["worker", "bullwork.integrations.django.main:app", *rest])
