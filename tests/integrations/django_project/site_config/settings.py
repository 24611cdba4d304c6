from pathlib import Path

from bullwork import Backoff

BASE_DIR = Path(__file__).resolve().parent.parent
SECRET_KEY = "for tests"
ROOT_URLCONF = "site_config.urls"
INSTALLED_APPS = ["bullwork.integrations.django", "shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "site.db",
        # Django never closes a database in memory.
        "TEST": {"NAME": BASE_DIR / "test.db"},
    }
}
TASKS = {
    "default": {
        "BACKEND": "bullwork.integrations.django.Backend",
        "QUEUES": ["default", "reports"],
        "OPTIONS": {
            "namespace": "shop",
            "task_options": {
                "shop.tasks.flaky": {"retries": 2, "backoff": Backoff.fixed(600)},
                "shop.tasks.hang": {"time_limit": 0.05},
            },
        },
    },
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}
