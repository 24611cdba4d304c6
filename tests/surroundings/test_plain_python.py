"""Under `bullwork worker`, a handler finds what it would in a plain program."""

import signal

import pytest

from bullwork import JobFailed

TASKS = "plain_tasks.py"

everywhere = pytest.mark.parametrize("executor", ["loop", "thread", "process", "async process"])


@everywhere
def test_each_job_starts_from_the_context_that_the_app_set_up(site, executor):
    for _ in range(2):
        assert site.send(f"meddle {executor}").get(30) == ["0.666666666666", "from the lifespan"]


@everywhere
def test_a_forked_child_has_pythons_own_signal_handling(site, executor):
    assert site.send(f"childrens_signals {executor}").get(30) == {"handlers": True, "blocked": 0, "wakeup": -1}
    assert site.send(f"terminate_children {executor}").get(90) == [-signal.SIGTERM] * 6


@everywhere
def test_a_forked_child_can_exit(site, executor):
    assert site.send(f"exit_a_child {executor}").get(30) == 3


@everywhere
def test_the_last_attempt_knows_that_it_is(site, executor):
    for options, expected in (({}, ["False", "False", "True"]), ({"retries": 0}, ["True"])):
        job = site.send(f"last_attempts {executor}", **options)
        with pytest.raises(JobFailed):
            job.get(30)
        assert job.logs() == expected


def test_a_handler_in_a_process_has_the_main_thread(site):
    for _ in range(2):
        assert site.send("own the process").get(30) == [True, "a loop of its own", "the lifespan's loop"]
        assert site.send("own the process, async").get(30) == [True, -signal.SIGTERM]


@pytest.mark.parametrize("executor", ["process", "async process"])
def test_a_pool_process_frees_each_jobs_memory(site, executor):
    pid, _ = site.send(f"hold {executor}", {"how": "value"}).get(30)
    for how in ("error", "unstorable"):
        with pytest.raises(JobFailed):
            site.send(f"hold {executor}", {"how": how}).get(30)
        assert site.send(f"hold {executor}", {"how": "value"}).get(30) == [pid, 0]
