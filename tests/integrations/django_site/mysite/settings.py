"""A project for `@task`, on Django 5.2 and 6. Tests append their own settings."""

from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent.parent
SECRET_KEY = "for tests"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
INSTALLED_APPS = ["bullwork.integrations.django", "store"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "site.db"},
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "other.db"},
}
TASKS = {
    "default": {
        "BACKEND": "bullwork.integrations.django.Backend",
        "OPTIONS": {
            "database": "default",
            "include": ["store.scenario"],
            "task_options": {"*": {"time_limit": 100, "retries": 1}, "store.tasks.flaky": {"retries": 2}},
        },
    }
}
