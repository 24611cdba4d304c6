"""Writes stores/ with released code: `python -m tests.upgrade.write_stores [--source FOLDER] RELEASE [SETUP ...]`.

The stores stand for what users have. Never write them again to make a test pass. They hold no lifetime or delay
that matters and is shorter than twenty years, other than those that `dumps` starts again on each restore.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import date
from decimal import Decimal
from pathlib import Path
from unittest import mock

from tests.support.processes import ROOT, Process
from tests.support.servers import PostgresServer, RabbitServer, RedisCluster, RedisServer
from tests.support.waiting import until
from tests.upgrade import dumps
from tests.upgrade.observing import observe, observe_extension, plain

FIRST_RELEASE = "cbe4747"
#: The broker and the separate store of each. False is no store.
SETUPS = {
    "sqlite": ("sqlite", None),
    "redis": ("redis", None),
    "rabbitmq": ("rabbitmq", "redis"),
    "split": ("redis", "sqlite"),
    "rabbitmq-alone": ("rabbitmq", False),
    "postgres": ("postgres", None),
    "cluster": ("cluster", None),
}
RELEASES = {
    FIRST_RELEASE: ["sqlite", "redis", "rabbitmq", "split", "rabbitmq-alone"],
    "8b0cb6f": ["sqlite", "redis", "rabbitmq", "postgres", "cluster"],
}


def build_shop(release, name, url, results):
    from tests.upgrade.shop import build

    shop = build(url, results, namespace=name, upgraded=False)
    if release != FIRST_RELEASE:
        from tests.upgrade.shop_extension import extend

        extend(shop)
    return shop


class Scenario:
    """Brings a store into every state. No worker ever serves the queues `waiting`, `ordered` and `paused`."""

    def __init__(self, release, name, url, results):
        self.shop = build_shop(release, name, url, results)
        self.app, self.url, self.results = self.shop.app, url, results
        self.release, self.arguments = release, [release, name, url, results]
        self.is_rabbitmq = url.startswith("amqp")
        self.jobs, self.workflows = {}, {}

    def worker(self, queue):
        """It is killed when its block ends."""
        arguments = json.dumps([*self.arguments, queue])
        return Process(sys.executable, "-m", __spec__.name, self.release, "--work", arguments, cwd=ROOT)

    def add(self, name, job, state=None):
        self.jobs[name] = job
        if state:
            until(lambda: job.info().state == state, message=f"{name} to be {state}")
        return job

    def start(self, name, flow, done=0, failed=0):
        workflow = self.workflows[name] = flow.delay()
        until(lambda: (workflow.info().done, workflow.info().failed) == (done, failed), message=name)
        return workflow

    def play(self, extension=None):
        """`extension` is another scenario on the same store."""
        self.crash_suspects()
        with self.worker("default"):
            self.finished_jobs()
            self.unfinished_jobs()
            self.flows()
            self.await_statistics()
            self.waiting_jobs()
            if extension:
                from tests.upgrade import extended_scenario

                extended_scenario.play(extension)
            self.throttled_jobs()
        self.after_the_crash()

    def crash_suspects(self):
        suspects = [self.add(f"suspect {n}", self.shop.slow.using(queue="crashy").delay(n)) for n in range(3)]
        for deaths in range(4):
            wanted = [(state, deaths) for state in ["started" if deaths < 3 else "scheduled"] * 2 + ["started"]]
            with self.worker("crashy"):
                until(lambda: sorted((job.info().state, job.info().redeliveries) for job in suspects) == wanted)  # noqa: B023

    def finished_jobs(self):
        from tests.upgrade.shop import DECADES, KINDS

        shop, add = self.shop, self.add
        for kind, (_, value) in KINDS.items():
            add(f"result {kind}", shop.echo[kind].delay(value), "success")
        add("unstored", shop.unstored.delay(), "success")
        add("custom id", shop.add.using(id="order-17").delay(1, 7), "success")
        add("numbered", shop.add.using(numbered=True).delay(1, 1), "success")
        add("key free", shop.add.using(dedupe_key="free").delay(1, 2), "success")
        add("key in window", shop.add.using(dedupe_key="window", dedupe_window=DECADES).delay(1, 3), "success")
        add("dead", shop.flaky.delay(1), "failure")
        add("dead after retries", shop.flaky.using(retries=2).delay(2), "failure")
        add("rejected", shop.rejected.delay(), "revoked")
        add("expired", shop.add.using(expires=0.0001).delay(0, 0), "revoked")
        add("revoked", shop.add.using(countdown=DECADES).delay(0, 0)).revoke()
        other = type(self.app)(self.url, results=self.results, namespace=self.app.namespace)
        add("dead invalid", self.app.job(other.send("shop.add", {"x": "one"}).id, "default"), "failure")
        other.close()

    def unfinished_jobs(self):
        from bullwork import Backoff
        from tests.upgrade.shop import DECADES

        shop, add, long = self.shop, self.add, Backoff.fixed(DECADES)
        for name in ("started", "started and revoked"):
            job = add(name, shop.slow.using(dedupe_key=name).delay(4), "started")
            until(lambda: job.logs() and job.info().progress)  # noqa: B023
        add("scheduled", shop.add.using(countdown=DECADES, dedupe_key="scheduled").delay(2, 3))
        retried = add("retry", shop.flaky.using(retries=5, backoff=long).delay(5), "retry")
        retried.run_now()
        until(lambda: retried.info().retries == 2 and retried.info().state == "retry")
        add("last retry", shop.hopeless.using(retries=1, backoff=long).delay(), "retry")

    def flows(self):
        from bullwork import chord, group
        from tests.upgrade.shop import DECADES, ORDER

        shop, start = self.shop, self.start
        add, slow, flaky, total, model = shop.add, shop.slow, shop.flaky, shop.total, shop.echo["model"]
        later = add.using(queue="waiting")
        start("succeeded", chord([add.s(1, 1), add.s(2, 2)], total.s()), done=3)
        start("chain", add.s(1, 2) | slow.s() | add.s(10), done=1)
        start("group", group(add.s(1, 1), slow.s(5), later.s(3, 4)), done=1)
        start("chord", chord([add.s(1, 1), slow.s(5), later.s(3, 4)], total.s()), done=1)
        start("nested", add.s(1, 1) | group(add.s(10), later.s(20) | add.s(100)) | total.s(), done=2)
        start("typed", model.s(ORDER) | model.using(queue="waiting").s() | model.s(), done=1)
        start("ignoring", later.s(1, 1) | add.using(countdown=0.1, expires=DECADES, retries=2).si(4, 4))
        start("failed chain", add.s(1, 2) | flaky.s() | add.s(10), done=1, failed=1)
        start("failed group", group(add.s(1, 1), flaky.s(3)), done=1, failed=1)
        start("failed chord", chord([add.s(1, 1), flaky.s(3), later.s(2, 2)], total.s()), done=1, failed=1)
        start("rejected", add.s(1, 1) | shop.rejected.si() | add.si(1, 1), done=1, failed=1)
        start("revoked", add.s(1, 1) | add.using(countdown=DECADES).s(1) | add.s(1), done=1).revoke()

    def await_statistics(self):
        from bullwork import stats

        until(lambda: sum(info.last_run is not None for info in self.app.schedules()) >= 2)
        until(lambda: any(task.task == "shop.rejected" and task.revoked == 2 for task in stats.tasks(self.app)))

    def waiting_jobs(self):
        from tests.upgrade.shop import DECADES, KINDS, MOMENT, Size, Visit

        shop, add = self.shop, self.add

        def wait(name, task, *args, **kwargs):
            add(name, task.using(queue="waiting").delay(*args, **kwargs))

        for kind, (_, value) in KINDS.items():
            wait(f"argument {kind}", shop.echo[kind], value)
        wait("defaults omitted", shop.defaults, 1)
        wait("defaults given", shop.defaults, 1, 2, size=Size.SMALL)
        wait("variadic", shop.variadic, 1, date(2020, 1, 2), date(2020, 1, 3), flag=True, tea=Decimal("2.50"))
        wait("variadic empty", shop.variadic, 1)
        wait("untyped", shop.untyped, [1], {"a": None}, 3, "4", more=5.5)
        wait("raw", shop.raw, [Visit("/", MOMENT)])
        wait("headers", shop.headers.using(headers={"tenant": "ü"}, expires=DECADES, time_limit=60))
        wait("expires", shop.add.using(expires=1), 0, 0)
        wait("key pending", shop.add.using(dedupe_key="pending"), 2, 2)
        line = {"first": {}, "second": {}}
        if not self.is_rabbitmq:
            line |= {"low": {"priority": 9}, "lifo": {"lifo": True}, "high": {"priority": 1}}
            line |= {"low too": {"priority": 9}, "low lifo": {"priority": 9, "lifo": True}}
        for label, options in {**line, "third": {}}.items():
            add(f"ordered {label}", shop.in_line.using(queue="ordered", **options).delay(label))
        self.app.queue("paused").pause()
        add("paused", shop.add.using(queue="paused").delay(4, 5))

    def throttled_jobs(self):
        shop, add = self.shop, self.add
        add("welcome", shop.welcome.delay("acme"), "success")
        add("welcome again", shop.welcome.delay("acme"), "scheduled")
        for customer in ("acme", "zenith"):
            for page in range(4):
                job = shop.one_at_a_time.delay(customer, page)
                add(f"one at a time {customer} {page}", job, "scheduled" if page else "started")
        if self.release == FIRST_RELEASE:
            workflow = self.workflows["unfollowed"] = (shop.unfollowed.s(6) | shop.add.s(1)).delay()
            until(lambda: workflow.steps()[0].state == "success")
        for customer in ("acme", "zenith"):
            for page in range(5):
                job = shop.metered.delay(customer, page)
                add(f"metered {customer} {page}", job, "scheduled" if page > 1 else "success")

    def after_the_crash(self):
        self.jobs["started and revoked"].revoke()
        # Later releases start a workflow in one atomic operation, except in a cluster or with a separate store.
        if self.release == FIRST_RELEASE or self.is_rabbitmq or "cluster" in self.url:
            self.unstarted_workflow()
        self.add("due", self.shop.add.using(countdown=4).delay(3, 3))

    def unstarted_workflow(self):
        from bullwork import BrokerUnavailable

        with mock.patch.object(type(self.app.backend.broker), "enqueue", side_effect=BrokerUnavailable("gone")):
            try:
                (self.shop.add.s(4, 4) | self.shop.add.s(1)).delay()
            except BrokerUnavailable as error:
                [self.workflows["unstarted"]] = error.enqueued

    def handles(self):
        return {
            "jobs": {name: (job.id, job.queue) for name, job in self.jobs.items()},
            "workflows": {name: workflow.id for name, workflow in self.workflows.items()},
        }

    def play_without_a_store(self):
        from tests.upgrade.shop import DECADES, ORDER

        shop = self.shop
        with self.worker("default"):
            self.add("started", shop.slow.delay(4))
            self.add("dead", shop.flaky.delay(1))
            self.add("dead after retries", shop.flaky.using(retries=2).delay(2))
            until(lambda: len(self.app.dead_letters()) == 2)
        self.add("argument model", self.shop.echo["model"].delay(ORDER))
        self.add("scheduled", self.shop.add.using(countdown=DECADES).delay(2, 3))
        self.app.queue("paused").pause()
        self.add("paused", self.shop.add.using(queue="paused").delay(4, 5))
        self.add("due", self.shop.add.using(countdown=4).delay(3, 3))


def rabbitmq_queues(server, namespace):
    listed = json.loads(server.ctl("list_queues", "name", "arguments", "--formatter", "json"))
    return {
        queue["name"]: {key: value for key, _, value in queue["arguments"]}
        for queue in listed
        if queue["name"].startswith(f"{namespace}.") and "@scratch" not in queue["name"]
    }


def write(release, setup, stack):
    from bullwork import stats

    name = setup if release == FIRST_RELEASE else f"{setup}-{release}"
    kinds, file = SETUPS[setup], Path(stack.enter_context(tempfile.TemporaryDirectory())) / "bullwork.db"
    redis = stack.enter_context(RedisServer()) if "redis" in kinds else None
    rabbit = stack.enter_context(RabbitServer()) if "rabbitmq" in kinds else None
    urls = {"sqlite": f"sqlite:///{file}", "redis": redis and redis.url, "rabbitmq": rabbit and rabbit.url}
    postgres = stack.enter_context(PostgresServer()) if "postgres" in kinds else None
    cluster = stack.enter_context(RedisCluster()) if "cluster" in kinds else None
    urls |= {"postgres": postgres and postgres.url, "cluster": cluster and cluster.url}
    arguments = [release, name, *(urls.get(kind, kind) for kind in kinds)]
    scenario, extension = Scenario(*arguments), None if release == FIRST_RELEASE else Scenario(*arguments)
    app, has_store = scenario.app, kinds[1] is not False
    scenario.play(extension) if has_store else scenario.play_without_a_store()
    content = {"release": release, "setup": kinds, "written_at": time.time(), **scenario.handles()}
    if postgres:
        content["postgres"] = dumps.dump_postgres(postgres)
    if cluster:
        content["cluster"] = [key for node in cluster.nodes for key in dumps.dump_redis(node.client())]
    if redis:
        content["redis"] = dumps.dump_redis(redis.client())
    if "sqlite" in kinds:
        dumps.dump_sqlite(file, name)
    if has_store:
        content["seen"] = observe(app, content["jobs"], content["workflows"])
        content["statistics"] = plain({"tasks": stats.tasks(app, "day"), "series": stats.series(app, "day")})
    else:
        content["dead letters"] = plain(app.dead_letters())
    if extension:
        content["extension"] = {**extension.handles(), "seen": observe_extension(app, **extension.handles())}
        extension.app.close()
    app.close()
    if rabbit:
        content["rabbitmq"] = asyncio.run(dumps.dump_rabbitmq(rabbit.url, rabbitmq_queues(rabbit, name)))
    dumps.save(name, content)


def stall_after_the_unfollowed_step():
    from bullwork.workflow.progress import Progress

    ended = Progress.ended

    async def stall_after_unfollowed(self, records):
        if records[0].message.task == "shop.unfollowed":
            await asyncio.Event().wait()
        await ended(self, records)

    Progress.ended = stall_after_unfollowed


def work(release, name, url, results, queue):
    if release == FIRST_RELEASE:
        stall_after_the_unfollowed_step()
    socket.gethostname = lambda: "old-host"
    # Stored tracebacks must not name this machine's folders.
    frame = traceback.StackSummary.format_frame_summary
    traceback.StackSummary.format_frame_summary = lambda *args: re.sub(r'"/.*/(?=bullwork/)', '"', frame(*args))
    app = build_shop(release, name, url, results).app
    if queue != "default":
        app.declared_schedules.clear()
    asyncio.run(app.worker(queues=[queue], concurrency=30, id="old-worker").run())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", choices=RELEASES)
    parser.add_argument("setups", nargs="*")
    parser.add_argument("--source", help="the src folder of the release; by default it is taken from git")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        return work(*json.loads(arguments.work))
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.source:
            archive = subprocess.check_output(["git", "archive", arguments.release, "src"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        # This is why bullwork is imported only inside functions.
        source = os.environ["PYTHONPATH"] = os.path.abspath(arguments.source or f"{folder}/src")
        sys.path.insert(0, source)
        assert __import__("bullwork").__file__.startswith(source)
        dumps.STORES.mkdir(exist_ok=True)
        for setup in arguments.setups or RELEASES[arguments.release]:
            with contextlib.ExitStack() as stack:
                write(arguments.release, setup, stack)


if __name__ == "__main__":
    main()
