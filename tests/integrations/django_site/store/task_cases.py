"""`@task` under other settings than the project's. Run by Django's own test runner."""

from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.test import TestCase, TransactionTestCase, override_settings

from bullwork import InvalidArguments, InvalidOption, JobFailed, Unsupported, chain
from bullwork.integrations.django import get_app
from bullwork.testing import Sandbox
from store import tasks
from store.models import Note, count_notes

BACKEND = "bullwork.integrations.django.Backend"
IMMEDIATE = {"default": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"}}


def options(**given):
    return override_settings(TASKS={"default": {"BACKEND": BACKEND, "OPTIONS": given}})


class SettingsTests(TestCase):
    def test_options_for_one_task_beat_the_decorator_which_beats_those_for_all(self):
        def chosen():
            return [(each.options.retries, each.options.time_limit) for each in (tasks.add, tasks.flaky, count_notes)]

        assert chosen() == [(1, 100), (2, 50), (1, 100)]
        with options(url="memory://", task_options={"store.models.count_notes": {"queue": "slow"}}):
            assert chosen() == [(0, None), (5, 50), (0, None)]
            assert count_notes.delay().queue == "slow"
        assert chosen() == [(1, 100), (2, 50), (1, 100)]
        assert count_notes.delay().queue == "default"

    def test_a_sandbox_is_back_after_an_override(self):
        with Sandbox(get_app()) as sandbox:
            with options(url="memory://", namespace="elsewhere"):
                assert tasks.add.delay(1, 1).info().state == "pending"
                assert (tasks.add.app, get_app().namespace) == (get_app(), "elsewhere")
            tasks.add.delay(2, 2)
            assert [info.value for info in sandbox.drain()] == [4]

    def test_mistakes_are_reported_at_first_use(self):
        for overridden, text in (
            (options(database="defualt"), "Did you mean 'default'"),
            (options(database="default", url="memory://"), "leave out url"),
            (options(task_options={"*": {"name": "x"}}), "name"),
            (options(task_options={"store.tasks.awrite": {"executor": "thread"}}), "store.tasks.awrite"),
            (override_settings(TASKS={"default": {"BACKEND": "other.Queue"}}), "uses Queue. Set its BACKEND"),
        ):
            with overridden:
                self.assertRaisesRegex(ImproperlyConfigured, text, tasks.add.delay, 1, 2)
        with options(url="memory://", task_options={"store.tasks.ad": {"retries": 1}}):
            self.assertRaisesRegex(InvalidOption, "Did you mean 'store.tasks.add'", get_app().worker)
        self.assertRaisesRegex(ImproperlyConfigured, "has no 'nowhere'", get_app, "nowhere")

    @override_settings(TASKS={"default": {"BACKEND": "django.tasks.backends.dummy.DummyBackend"}})
    def test_the_dummy_backend_runs_nothing(self):
        assert tasks.write.delay("a").info().state == "pending"
        assert not Note.objects.exists()


@override_settings(TASKS=IMMEDIATE)
class ImmediateTests(TestCase):
    def test_a_job_has_run_in_the_callers_transaction_when_delay_returns(self):
        Note.objects.create(text="first")
        assert [tasks.write.delay("a").get(0), tasks.awrite.delay("b").get(0)] == [2, 3]
        tasks.write_twice.delay("c")
        assert Note.objects.count() == 5

    async def test_from_async_code(self):
        await Note.objects.acreate(text="first")
        assert await (await tasks.write.adelay("a")).aget(0) == 2
        assert await (await tasks.awrite.adelay("b")).aget(0) == 3
        assert tasks.add.delay(1, 2).get(0) == 3

    def test_retries_failures_and_workflows(self):
        assert tasks.flaky.delay(3).get(0) == 3
        self.assertRaisesRegex(JobFailed, "not yet", tasks.flaky.delay(9).get, 0)
        assert chain(tasks.add.s(1, 2), tasks.add.s(4)).delay().get(0) == 7

    def test_durable_jobs_and_error_handlers(self):
        with transaction.atomic():
            assert tasks.fulfil.delay("a").get(0) == "aa"
        assert (Note.objects.count(), get_app().dead_letters()) == (6, [])
        tasks.fail.delay()
        assert Note.objects.filter(text="LookupError").exists()

    def test_a_later_time_is_refused(self):
        self.assertRaisesRegex(Unsupported, "later", tasks.add.using(countdown=60).delay, 1, 2)

    @override_settings(TASKS=None)
    def test_it_is_what_the_tests_of_a_project_without_the_setting_have(self):
        assert tasks.add.delay(1, 2).get(0) == 3


@options(url="memory://")
class OnCommitTests(TransactionTestCase):
    databases = frozenset({"default", "other"})

    def setUp(self):
        self.sandbox = self.enterContext(Sandbox(get_app()))

    def enqueued(self):
        return [job.arguments["x"] for job in self.sandbox.enqueued()]

    def test_it_waits_for_the_commit(self):
        tasks.add.delay_on_commit(0, 0)
        with transaction.atomic():
            tasks.add.using(priority=3).delay_on_commit(1, 0)
            self.assertRaises(InvalidArguments, tasks.add.delay_on_commit, "one", 0)
            with transaction.atomic():
                tasks.add.delay_on_commit(2, 0)
                transaction.set_rollback(True)
            assert self.enqueued() == [0]
        assert self.enqueued() == [0, 1]
        assert self.sandbox.assert_enqueued(tasks.add, 1).priority == 3

    def test_it_cannot_wait_for_a_manual_commit(self):
        transaction.set_autocommit(False)
        self.addCleanup(transaction.set_autocommit, True)
        self.assertRaises(transaction.TransactionManagementError, tasks.add.delay_on_commit, 1, 0)
        assert self.enqueued() == []

    def test_it_waits_for_every_database(self):
        for x, rolled_back in enumerate(("default", "other", None)):
            with transaction.atomic("other"):
                with transaction.atomic():
                    tasks.add.delay_on_commit(x, 0)
                    if rolled_back:
                        connections[rolled_back].set_rollback(True)
                assert self.enqueued() == []
        assert self.enqueued() == [2]


@options(url="memory://")
class CapturedCommitTests(TestCase):
    databases = frozenset({"default", "other"})

    def test_a_test_case_can_stand_in_for_the_commit(self):
        with Sandbox(get_app()) as sandbox:
            with self.captureOnCommitCallbacks(execute=True) as callbacks:
                tasks.add.delay_on_commit(1, 0)
                async_to_sync(tasks.add.adelay_on_commit)(2, 0)
                assert sandbox.enqueued() == []
            assert (len(callbacks), [info.value for info in sandbox.drain()]) == (2, [1, 2])
