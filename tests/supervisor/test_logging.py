"""The app's own logging set-up, under `bullwork worker`."""

import json
import logging
import pickle

import pytest

TASKS = """
import contextlib, logging, logging.config, os, warnings
from bullwork import App

@contextlib.asynccontextmanager
async def lifespan():
    {in_lifespan}
    yield

app = App(namespace=os.environ["SAMPLE_NAMESPACE"], lifespan=lifespan)
{at_import}

@app.task(executor={executor!r})
def talk():
    logging.getLogger("shop").debug("a detail")
    logging.getLogger("shop").warning("a warning")
    logging.info("from the root")
"""
FORMAT = "%(levelname)s %(job_task)s %(message)s"
BASIC = f"logging.basicConfig(filename='app.log', level=logging.DEBUG, format={FORMAT!r})"
CONFIG = {
    "version": 1,
    "formatters": {"own": {"format": FORMAT}},
    "handlers": {"file": {"class": "logging.FileHandler", "filename": "app.log", "formatter": "own"}},
    "root": {"level": "DEBUG", "handlers": ["file"]},
}
DICT = f"logging.config.dictConfig({CONFIG})"


def run(site, *flags, at_import="", in_lifespan="pass", executor=None):
    source = TASKS.format(at_import=at_import, in_lifespan=in_lifespan, executor=executor)
    (site.folder / "tasks.py").write_text(source.replace("executor=None", ""))
    site.send("talk")
    worker = site.start("--burst", *flags, ready=0)
    assert worker.wait() == 0
    file = site.folder / "app.log"
    return worker.output, file.read_text() if file.exists() else ""


@pytest.mark.parametrize(
    "how",
    [{"at_import": BASIC}, {"in_lifespan": BASIC, "executor": "process"}, {"in_lifespan": DICT}],
    ids=["basic", "basic-in-lifespan-with-a-pool", "dict-in-lifespan"],
)
def test_the_apps_set_up_gets_every_record_once(site, how):
    console, file = run(site, **how)
    for text in ("DEBUG tasks.talk a detail", "WARNING tasks.talk a warning", "is ready", "succeeded in"):
        assert file.count(text) == 1
    assert "a warning" not in console


def test_the_default_takes_only_what_the_app_has_no_handler_for(site):
    own = "logging.getLogger('shop').addHandler(logging.StreamHandler()); warnings.warn('so old')"
    console, _ = run(site, at_import=own)
    assert console.splitlines().count("a warning") == console.count("a warning") == 1
    assert console.count("UserWarning: so old") == console.count("is ready") == 1
    assert "root (tasks.talk" in console
    assert "a detail" not in console


@pytest.mark.parametrize("set_up", [BASIC, "logging.basicConfig(level=logging.DEBUG)"], ids=["file", "console"])
def test_flags_that_are_given_still_count(site, set_up):
    console, file = run(site, "--log-level", "warning", "--log-format", "json", at_import=set_up)
    assert [json.loads(line)["message"] for line in console.splitlines()] == ["a warning"]
    assert file == ("WARNING tasks.talk a warning\n" if set_up is BASIC else "")


async def test_records_are_labelled_without_patching_logging(make_app, caplog):
    app = make_app("memory://")
    app.task(name="t")(lambda: logging.getLogger("shop").warning("hello", extra={"job_id": "mine"})).delay()
    await app.worker(burst=True).run()
    [record] = [each for each in caplog.records if each.name == "shop"]
    assert logging.Logger.makeRecord.__module__ == "logging"
    for each in (record, pickle.loads(pickle.dumps(record))):
        assert logging.Formatter("{job_id} {job_task}", style="{", defaults={"job_task": 0}).format(each) == "mine t"
