"""A Django project's LOGGING, under `manage.py bullwork_worker`."""

from tests.integrations.test_django import manage, project  # noqa: F401

TASK = """
@task
def talk():
    import logging
    logging.getLogger("shop").debug("a detail")
    logging.getLogger("django.dispatch").error("from Django")
"""
LOGGING = """
LOGGING = {
    "version": 1,
    "handlers": {"file": {"class": "logging.FileHandler", "filename": BASE_DIR / "site.log"}},
    "root": {"level": "DEBUG", "handlers": ["file"]},
    "loggers": {"django": {"level": "INFO"}},
}
"""


def work(folder, settings=""):
    for name, text in (("shop/tasks.py", TASK), ("site_config/settings.py", settings)):
        with (folder / name).open("a") as source:
            source.write(text)
    manage(folder, "shell", "-c", "from shop import tasks; tasks.talk.enqueue()")
    return manage(folder, "bullwork_worker", "--burst").stderr


def test_the_projects_logging_gets_each_record_once(project):  # noqa: F811
    console, file = work(project, LOGGING), (project / "site.log").read_text()
    for text in ("a detail", "from Django", "is ready"):
        assert (file.count(text), console.count(text)) == (1, 0)


def test_without_one_djangos_own_errors_are_shown(project):  # noqa: F811
    console = work(project)
    assert (console.count("from Django"), console.count("a detail")) == (1, 0)
