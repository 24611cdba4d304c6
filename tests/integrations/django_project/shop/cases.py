"""Run by Django's own test runner."""

import sqlite3
import sys
from datetime import datetime, timedelta

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.db.backends.signals import connection_created
from django.tasks import TaskResultStatus, default_task_backend, signals, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import TransactionTestCase, override_settings
from django.utils import timezone

from bullwork import InvalidOption, JobFailed, JobRevoked, TimeLimitExceeded, group
from bullwork.integrations.django import Backend, get_app, signature
from bullwork.testing import Sandbox
from shop import tasks
from shop.models import Note

BACKEND = "bullwork.integrations.django.Backend"


class BackendTests(TransactionTestCase):
    def setUp(self):
        self.sandbox = self.enterContext(Sandbox(get_app()))

    def listen(self, signal, receiver):
        signal.connect(receiver, weak=False)
        self.addCleanup(signal.disconnect, receiver)

    def test_a_result_from_enqueue_to_finish(self):
        result = tasks.add.enqueue((1,), y=[2])
        assert (result.status, result.attempts, result.args, result.kwargs) == ("READY", 0, [[1]], {"y": [2]})
        result.refresh()
        assert (result.status, result.started_at, result.worker_ids) == ("READY", None, [])
        self.sandbox.drain()
        result.refresh()
        assert (result.status, result.return_value, result.attempts, result.errors) == ("SUCCESSFUL", [1, 2], 1, [])
        assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
        assert tasks.add.get_result(result.id) == result
        self.assertRaises(TaskResultMismatch, tasks.write.get_result, result.id)

    def test_positional_arguments_are_stored_by_name_so_that_secrets_can_be_masked(self):
        result = tasks.log_in.enqueue("ada", "hunter22", "k1", "k2")
        [job] = self.sandbox.enqueued()
        assert job.data["args"] == {"user": "ada", "password": "hunter22", "tokens[0]": "k1", "tokens[1]": "k2"}
        for names in (("y", "x"), ("old_x", "old_y")):
            get_app().send(tasks.add.module_path, {"args": dict(zip(names, "ab", strict=True)), "kwargs": {}})
        assert [info.value for info in self.sandbox.drain()] == [result.args, "ba", "ab"]

    def test_a_task_in_a_schedule_and_in_a_workflow(self):
        self.addCleanup(get_app().declared_schedules.clear)
        get_app().schedule("nightly", signature(tasks.add, 2, y=3), cron="0 3 * * *")
        assert [each.task for each in get_app().schedules()] == [tasks.add.module_path]
        workflow = group(signature(tasks.add, 2, y=3), signature(tasks.add.using(priority=5), 1, 1)).delay()
        assert [info.value for info in self.sandbox.drain()] == [2, 5]
        assert workflow.get(0) == [5, 2]

    def test_a_view_enqueues(self):
        id = self.client.get("/add/").text
        self.sandbox.drain()
        assert tasks.add.get_result(id).return_value == 5

    def test_ids_that_are_no_results(self):
        for id in ("nothing", "", "wait", "x" * 999, get_app().send("not.django").id):
            self.assertRaises(TaskResultDoesNotExist, default_task_backend.get_result, id)

    def test_bad_calls_are_refused(self):
        self.assertRaises(TypeError, tasks.add.enqueue, object(), 1)
        self.assertRaises(ValueError, tasks.add.enqueue, float("nan"), 1)
        self.assertRaises(InvalidTask, tasks.add.using, queue_name="nowhere")
        assert self.sandbox.enqueued() == []

    def test_priority(self):
        results = [tasks.add.using(priority=priority).enqueue(priority, 0) for priority in (-100, 0, 100, -1, 1)]
        assert [info.value for info in self.sandbox.drain()] == [100, 1, 0, -1, -100]
        assert [tasks.add.get_result(result.id).task.priority for result in results] == [-100, 0, 100, -1, 1]

    def test_defer(self):
        later = timezone.now() + timedelta(hours=1)
        result = tasks.add.using(run_after=later, queue_name="reports").enqueue(1, 2)
        info = get_app().job(result.id).info()
        assert (info.state, info.queue) == ("scheduled", "reports")
        assert abs(info.eta - later) < timedelta(seconds=1)
        assert tasks.add.get_result(result.id).task == result.task

    @override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    def test_naive_times_are_in_the_projects_zone(self):
        later = datetime.now() + timedelta(hours=1)  # noqa: DTZ005
        result = tasks.add.get_result(tasks.add.using(run_after=later).enqueue(1, 2).id)
        assert 3500 < self.sandbox.assert_enqueued(tasks.add.module_path, args={"x": 1, "y": 2}).countdown <= 3600
        assert result.task.run_after == later
        assert abs(result.enqueued_at - timezone.now()) < timedelta(minutes=1)

    def test_errors_keep_their_class(self):
        results = [tasks.sell_out.enqueue(), tasks.add.enqueue(1, "a"), tasks.hang.enqueue(), tasks.add.enqueue(1, 2)]
        get_app().job(results[-1].id).revoke()
        self.assertRaises(tasks.OutOfStock, self.sandbox.drain)
        for result, kind in zip(results, (tasks.OutOfStock, TypeError, TimeLimitExceeded, JobRevoked), strict=True):
            result.refresh()
            assert (result.status, [error.exception_class for error in result.errors]) == ("FAILED", [kind])
        assert "in sell_out" in results[0].errors[0].traceback
        assert [result.attempts for result in results] == [1, 1, 1, 0]

    def test_retries_and_context(self):
        result = tasks.flaky.enqueue(3)
        self.sandbox.drain()
        result.refresh()
        assert result.return_value == [3, result.id, "RUNNING"]
        assert (result.attempts, [error.exception_class for error in result.errors]) == (3, [ValueError] * 2)
        assert result.started_at < result.last_attempted_at

    def test_signals(self):
        heard = []
        for name in ("enqueued", "started", "finished"):

            def receiver(sender, task_result, name=name, **_):
                stored = default_task_backend.get_result(task_result.id).status
                heard.append((name, task_result.status, stored == task_result.status, sender, sys.exc_info()[0]))

            self.listen(getattr(signals, f"task_{name}"), receiver)
        start = [("enqueued", "READY", True, Backend, None), *[("started", "RUNNING", True, Backend, None)] * 3]
        for succeed_at, status, error in ((3, "SUCCESSFUL", None), (4, "FAILED", ValueError)):
            heard.clear()
            tasks.flaky.enqueue(succeed_at)
            self.sandbox.drain(raise_errors=False)
            self.assertEqual(heard, [*start, ("finished", status, True, Backend, error)])

    def test_a_failing_receiver_changes_no_outcome(self):
        for signal in (signals.task_started, signals.task_finished):
            self.listen(signal, lambda **_: 1 / 0)
        tasks.add.enqueue(1, 2)
        assert [info.value for info in self.sandbox.drain()] == [3]

    async def test_async_tasks_and_the_orm(self):
        opened, heard = [], []
        self.listen(connection_created, lambda connection, **_: opened.append(connection))
        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            self.listen(signal, lambda task_result, **_: heard.append(task_result.status))
        result = await tasks.awrite.aenqueue("hello")
        await self.sandbox.adrain()
        await result.arefresh()
        assert result.return_value == ["hello", 1]
        assert heard == [TaskResultStatus.READY, TaskResultStatus.RUNNING, TaskResultStatus.SUCCESSFUL]
        assert await Note.objects.acount() == 1

    def test_an_async_tasks_connection_is_closed(self):
        opened = []
        self.listen(connection_created, lambda connection, **_: opened.append(connection))
        tasks.awrite.enqueue("a")
        tasks.awrite.enqueue("b")
        self.sandbox.drain()
        assert [each.connection for each in opened] == [None, None]

    def test_stale_connections_are_closed_around_jobs(self):
        tasks.connections_used.clear()
        tasks.write.enqueue("a", leave_a_transaction_open=True)
        tasks.write.enqueue("b")
        self.sandbox.drain()
        first, second = tasks.connections_used
        assert first is not second and Note.objects.count() == 2
        self.assertRaisesRegex(sqlite3.ProgrammingError, "closed", second.execute, "SELECT 1")

    def on_success(self, hook):
        self.addCleanup(get_app().worker_setups.remove, get_app().on_worker(lambda worker: worker.on_success(hook)))

    def test_a_def_hook_uses_the_orm(self):
        self.on_success(lambda message, result: Note.objects.create(text=result.value))
        for text in "abc":
            tasks.add.enqueue(text, "!")
        self.sandbox.drain()
        assert [note.text for note in Note.objects.order_by("pk")] == ["a!", "b!", "c!"]

    def test_an_async_hook_outlives_a_dropped_connection(self):
        async def hook(message, result):
            await Note.objects.acreate(text=result.value)
            await sync_to_async(lambda: connection.connection.close())()

        self.on_success(hook)
        for text in "ab":
            tasks.add.enqueue(text, "!")
            self.sandbox.drain()
        assert [note.text for note in Note.objects.order_by("pk")] == ["a!", "b!"]

    def test_a_name_from_the_queue_is_never_imported(self):
        job = get_app().send("shop.script.run", {"args": {}, "kwargs": {}})
        self.assertRaisesRegex(JobFailed, "UnknownTask", self.sandbox.drain)
        self.assertRaises(TaskResultDoesNotExist, default_task_backend.get_result, job.id)
        assert "shop.script" not in sys.modules

    def test_options_for_a_misspelt_task_stop_the_worker(self):
        options = {"url": "memory://", "task_options": {"shop.tasks.ad": {"retries": 1}}}
        with override_settings(TASKS={"default": {"BACKEND": BACKEND, "OPTIONS": options}}):
            self.assertRaisesRegex(InvalidOption, "Did you mean 'shop.tasks.add'", get_app().worker)

    def test_settings_are_checked(self):
        for options, text in (
            ({"NAMESPCE": "x"}, "Did you mean 'namespace'"),
            ({"task_options": {"retries": 3}}, "maps a task's path"),
            ({"task_options": {"*": {"retries": -1}}}, "retries must be"),
        ):
            with override_settings(TASKS={"default": {"BACKEND": BACKEND, "OPTIONS": options}}):
                self.assertRaisesRegex(ImproperlyConfigured, text, get_app)
        with override_settings(
            TASKS={"default": {"BACKEND": BACKEND, "OPTIONS": {"URL": "memory://", "RESULTS": False}}}
        ):
            assert not task_backends["default"].supports_get_result
            self.assertRaises(NotImplementedError, tasks.add.enqueue(1, 2).refresh)
