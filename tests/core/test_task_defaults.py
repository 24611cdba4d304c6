"""Options that an app gives to every task."""

import pytest

from bullwork import App, Backoff, InvalidOption, JobFailed


async def test_defaults_apply_to_the_tasks_that_do_not_set_them(make_app, start_worker):
    app = make_app("memory://", task_defaults={"retries": 2, "backoff": Backoff.none(), "queue": "shop"})

    def fail():
        raise ValueError

    tasks = [app.task("plain")(fail), app.task("own", retries=1)(fail), app.task("cleared", retries=None)(fail)]
    await start_worker(app, queues="shop")
    jobs = [await task.adelay() for task in tasks]
    for job in jobs:
        with pytest.raises(JobFailed):
            await job.aget(30)
    assert [(await job.ainfo()).retries for job in jobs] == [2, 1, 0]


def test_a_default_soft_limit_gives_way_to_a_shorter_time_limit():
    app = App("memory://", task_defaults={"soft_time_limit": 50, "time_limit": 60})
    options = app.task("quick", time_limit=10)(lambda: None).options
    assert (options.soft_time_limit, options.time_limit) == (None, 10)
    with pytest.raises(InvalidOption, match="task_defaults set that to 60 s"):
        app.task("slow", soft_time_limit=90)


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"retires": 3}, "task_defaults has no option 'retires'. Did you mean 'retries'"),
        ({"retries": "3"}, "retries must be a whole number"),
        ({"name": "one"}, "cannot hold name"),
        ({"executor": "thread"}, "only executor='process'"),
        ([("retries", 3)], "must be a dict"),
    ],
)
def test_bad_defaults_are_refused_when_the_app_is_made(defaults, message):
    with pytest.raises(InvalidOption, match=message):
        App("memory://", task_defaults=defaults)
