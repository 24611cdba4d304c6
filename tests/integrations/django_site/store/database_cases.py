"""Tests of a project whose jobs are in its database. Run by Django's own test runner, and by pytest-django."""

import time
from contextlib import contextmanager
from functools import partial
from unittest import skipIf

import django
from asgiref.sync import async_to_sync
from django.core.management import CommandError, call_command
from django.db import IntegrityError, connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase

from bullwork import JobNotFound, chain, group
from bullwork.integrations.django import get_app
from bullwork.testing import Sandbox
from store import tasks
from store.models import Note, count_notes


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


class StartsEmpty:
    def test_nothing_is_left_from_another_test(self):
        assert not any(get_app().queue().counts().values()) and not get_app().queue().status().paused
        assert tasks.add.using(id="once").delay(1, 2).info().state == "pending"
        get_app().queue().pause()

    test_nor_from_that_one = test_nothing_is_left_from_another_test


class Transactions(StartsEmpty):
    def test_a_job_exists_exactly_if_its_block_commits(self):
        with Sandbox(get_app()) as sandbox:
            tasks.add.delay(0, 0)
            with transaction.atomic():
                tasks.add.delay(1, 0)
                with rolled_back(), transaction.atomic():
                    tasks.add.delay_many([(2, 0), (3, 0)])
                    chain(tasks.add.s(4, 0), tasks.add.s(1)).delay()
                with transaction.atomic():
                    async_to_sync(tasks.add.adelay)(5, 0)
                    workflow = chain(tasks.add.s(6, 0), tasks.add.s(1)).delay()
            with rolled_back():
                async_to_sync(tasks.add.adelay)(8, 0)
            assert [job.arguments["x"] for job in sandbox.enqueued()] == [0, 1, 5, 6]
            assert [info.value for info in sandbox.drain()] == [0, 1, 5, 6, 7]
            assert workflow.get(0) == 7

    def test_without_a_sandbox(self):
        with rolled_back():
            lost = tasks.add.delay(1, 2)
        with transaction.atomic():
            kept = tasks.add.delay(1, 2)
        assert kept.info().state == "pending"
        self.assertRaises(JobNotFound, lost.info)

    def test_dedupe(self):
        first, second = (tasks.add.using(dedupe_key=key) for key in "ab")
        with rolled_back():
            second.delay(0, 0)
        stored = first.delay(1, 0)
        with transaction.atomic():
            assert first.delay(2, 0).id == stored.id
            held = second.delay(3, 0)
            assert second.delay(4, 0).id == held.id
        assert (held.info().data["x"], get_app().queue().counts()["pending"]) == (3, 2)

    def test_handlers_and_hooks_see_the_tests_rows(self):
        Note.objects.create(text="first")
        seen = []
        setup = get_app().on_worker(lambda worker: worker.on_success(lambda *_: seen.append(Note.objects.count())))
        self.addCleanup(get_app().worker_setups.remove, setup)
        with Sandbox(get_app()) as sandbox:
            jobs = [tasks.write.delay("a"), tasks.awrite.delay("b"), count_notes.delay(), tasks.in_a_process.delay()]
            tasks.write_twice.delay("c")
            sandbox.drain()
            assert [job.get(0) for job in jobs[:3]] == [2, 3, 3]
        assert (Note.objects.count(), len(seen), seen[-1]) == (5, 7, 5)

    def test_a_hook_does_not_lock_the_next_job_out(self):
        @transaction.atomic
        def slow_hook(message, _):
            Note.objects.create(text=message.id)
            time.sleep(0.05)

        setup = get_app().on_worker(lambda worker: worker.on_success(slow_hook))
        self.addCleanup(get_app().worker_setups.remove, setup)
        with Sandbox(get_app()) as sandbox:
            tasks.write.delay_many([("a",), ("b",)])
            tasks.awrite.delay("c")
            assert [info.retries for info in sandbox.drain()] == [0, 0, 0]
        assert Note.objects.count() == 6

    def test_a_failed_query_does_not_break_the_test(self):
        with Sandbox(get_app()) as sandbox:
            tasks.write.delay_many([("a",), ("a",), ("b",)])
            tasks.awrite.delay("a")
            self.assertRaises(IntegrityError, sandbox.drain)
        assert Note.objects.count() == 2

    def test_a_durable_job_does_each_thing_once(self):
        with Sandbox(get_app()) as sandbox:
            job = tasks.fulfil.delay("a")
            sandbox.drain(replay_steps=True)
            assert job.get(0) == "aa"
            assert len(sandbox.enqueued(tasks.write)) == 5
        assert Note.objects.count() == 6

    def test_no_sync_call_on_a_loop_gets_past_a_transaction(self):
        calls = partial(tasks.add.delay, 1, 2), partial(tasks.add.delay_on_commit, 1, 2), group(tasks.add.s(1, 2)).delay
        with Sandbox(get_app()) as sandbox:
            assert (async_to_sync(tasks.count_refusals)(*calls), sandbox.enqueued()) == (3, [])
            job = tasks.call_sync_forms.delay()
            sandbox.drain()
            assert (job.get(0), len(sandbox.enqueued(tasks.write))) == (2, 2)

    async def test_an_async_test(self):
        await Note.objects.acreate(text="first")
        with Sandbox(get_app()) as sandbox:
            jobs = [await tasks.write.adelay("a"), await tasks.awrite.adelay("b")]
            await sandbox.adrain()
            assert [await job.aget(0) for job in jobs] == [2, 3]


class InTestCase(Transactions, TestCase):
    def test_a_rollback_to_a_savepoint_drops_only_later_jobs(self):
        with Sandbox(get_app()) as sandbox:
            with transaction.atomic():
                tasks.add.delay(1, 0)
                savepoint = connection.savepoint()
                tasks.add.delay(2, 0)
                transaction.savepoint_rollback(savepoint)
            assert [job.arguments["x"] for job in sandbox.enqueued()] == [1]

    def test_a_handlers_callbacks_run_once(self):
        with Sandbox(get_app()) as sandbox, self.captureOnCommitCallbacks(execute=True) as callbacks:
            tasks.write_twice.delay("a")
            sandbox.drain()
        assert (callbacks, Note.objects.count()) == ([], 2)

    def test_an_enqueue_adds_no_queries_or_callbacks(self):
        with transaction.atomic(), self.assertNumQueries(0), self.captureOnCommitCallbacks() as callbacks:
            tasks.add.delay(1, 2)
        assert callbacks == []

    @skipIf(django.VERSION < (6, 0), "django.tasks came with Django 6")
    def test_django_tasks_share_the_app(self):
        from bullwork.integrations.django import signature
        from store.scenario import negate

        with Sandbox(get_app()) as sandbox:
            with rolled_back():
                negate.enqueue(0)
            result = negate.enqueue(1)
            chain(signature(negate, 2), tasks.add.s(5)).delay()
            assert sorted(info.value for info in sandbox.drain()) == [-2, -1, 3]
            result.refresh()
        assert result.return_value == -1

    def test_jobs_take_turns_on_the_tests_connection(self):
        with Sandbox(get_app()) as sandbox:
            for number in range(4):
                tasks.write.delay(f"a{number}")
                tasks.awrite.delay(f"b{number}")
            assert sorted(info.value for info in sandbox.drain(concurrency=8)) == list(range(1, 9))


class InTransactionTestCase(Transactions, TransactionTestCase):
    pass


class InSimpleTestCase(StartsEmpty, SimpleTestCase):
    def test_the_worker_command_keeps_off_the_real_database(self):
        self.assertRaisesRegex(CommandError, "Sandbox", call_command, "bullwork_worker")
