"""Copies of Django projects, run by the interpreters that scripts/setup makes for Django 5.2 and 6."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.ports import free_port, is_listening
from tests.support.processes import ROOT, Process

PYTHONS = {"5.2": Path(sys.executable), "6": ROOT / ".venv-django/bin/python"}
SITE = Path(__file__).with_name("django_site")
SHOP = ROOT / "examples/django_shop"


class Project:
    def __init__(self, source, folder, version, settings=""):
        self.python = PYTHONS[version]
        assert self.python.exists(), "Run scripts/setup, which makes .venv-django."
        self.path = shutil.copytree(source, folder / "project", ignore=shutil.ignore_patterns("*.db*"))
        self.env = {"DJANGO_SETTINGS_MODULE": "mysite.settings"}
        self.add_settings(f"import django\nassert django.__version__.startswith('{version}.')\n{settings}")

    def add_settings(self, text):
        with (self.path / "mysite/settings.py").open("a") as settings:
            settings.write(f"\n{text}\n")

    def use_postgres(self, url, **more):
        parts = urlsplit(url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.path[1:], "USER": parts.username}
        database |= {"PASSWORD": parts.password or "", "HOST": parts.hostname, "PORT": parts.port, **more}
        self.add_settings(f"DATABASES['default'] = {database!r}")

    def run(self, *args, code=0, input=""):
        """Returns all the output."""
        env = {name: value for name, value in (os.environ | self.env).items() if not name.startswith("PYTEST_")}
        done = subprocess.run(
            [self.python, *args],
            cwd=self.path,
            env=env,
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=170,
        )
        assert done.returncode == code, done.stdout
        return done.stdout

    def manage(self, *args, **options):
        return self.run("manage.py", *args, **options)

    def script(self, source, **options):
        return self.run("-c", f"import django; django.setup()\n{source}", **options)

    @contextlib.contextmanager
    def served(self, interface, *flags):
        """Gives the address of a real server."""
        port = free_port()
        kind = interface.lower()
        (self.path / "served.py").write_text(
            f"from django.core.{kind} import get_{kind}_application\napplication = get_{kind}_application()\n"
        )
        command = {
            "WSGI": ("gunicorn", "--timeout", "170", "--bind", f"127.0.0.1:{port}"),
            "ASGI": ("uvicorn", "--lifespan", "off", "--port", port),
        }[interface]
        with Process(self.python, "-m", *command, *flags, "served:application", cwd=self.path, env=self.env) as server:
            server.wait_until(lambda: is_listening(port), "it listens", 90)
            self.server = server
            yield f"http://127.0.0.1:{port}"
            assert "Traceback" not in server.output and "Warning" not in server.output
