"""Serves the dashboard over an imaginary shop's live work: python examples/dashboard_demo.py

The jobs are real, and run on workers in this process. The charts' earlier history is made up.
"""

import argparse
import asyncio
import itertools
import logging
import math
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from unittest import mock

from bullwork import BrokerUnavailable, BullworkError
from bullwork.dashboard import Dashboard
from bullwork.dashboard.server import Server
from bullwork.stats.store import Deposit
from bullwork.stats.tally import Histogram, Tally

ORDERS_A_SECOND = 2
CUSTOMERS = ["ada", "bo", "chen", "dara", "emil", "fatima", "gus", "hana"]
PRODUCTS = ["kettle", "teapot", "mug", "grinder", "scale", "filter-papers"]
SELLERS = {"brewhaus": 900, "leaf-and-cup": 260, "morning-goods": 60, "tiny-kiln": 20}
WORKERS = {
    "checkout-1": (["payments", "orders"], 8),
    "checkout-2": (["payments", "orders"], 8),
    "outbound-1": (["emails", "webhooks", "search"], 16),
    "reports-1": (["reports"], 8),
}


async def place_order(shop, order_id):
    email = f"{random.choice(CUSTOMERS)}@example.com"
    await shop.confirm.adelay(order_id, random.sample(PRODUCTS, random.randint(1, 3)))
    await shop.charge.adelay(order_id, random.randint(900, 24_000), f"tok_{secrets.token_hex(8)}")
    await shop.send_receipt.adelay(email, order_id)
    if order_id % 2:
        await notify(shop.deliver, "legacy" if order_id % 41 == 0 else "erp", order_id)
    if order_id % 10 == 0:
        await shop.ask_for_review.using(countdown=600).adelay(email)


async def notify(deliver, partner, order_id):
    event = {"type": "order.paid", "order_id": order_id}
    headers = {"Authorization": f"Bearer {secrets.token_hex(16)}"}
    await deliver.adelay(f"https://{partner}.example.com/hooks/orders", event, headers)


async def keep_ordering(shop):
    for order_id in itertools.count(48_200):
        try:
            await place_order(shop, order_id)
        except BrokerUnavailable as error:
            print(f"Order {order_id} was not placed: {error}", file=sys.stderr)
        await asyncio.sleep(random.expovariate(ORDERS_A_SECOND))


async def make_trouble(shop):
    """Something to find on every page."""
    await shop.app.queue("search").apause()
    for seller, products in reversed(SELLERS.items()):
        await shop.reindex.adelay_many([(f"SKU-{1000 + number}", seller) for number in range(products)])
    for order_id in range(47_000, 47_023):
        await notify(shop.deliver.using(retries=0), "legacy", order_id)
    for order_id in range(53 * 900, 53 * 906, 53):
        await shop.charge.adelay(order_id, 4990, f"tok_{secrets.token_hex(8)}")
    await shop.sales_report("europe", "antarctica", "asia", "atlantis", pages=2).using(id="sales-q4").adelay()
    await shop.sales_report("europe", "americas", "asia").adelay()


async def start_returns(shop):
    """Durable jobs. The first is approved, and the others wait for you to send their signal."""
    for order_id, customer in enumerate(CUSTOMERS[:3], 46_100):
        handle = shop.handle_return.using(id=f"return-{order_id}", headers={"requested_by": customer})
        await handle.adelay(order_id, f"{customer}@example.com")
    await shop.app.job("return-46100").asignal(shop.decision, shop.Decision(approved=True))


async def save_schedules(shop):
    """Schedules that sellers have made: one whose last run succeeds, one whose run fails, and one that is paused."""
    app = shop.app
    await app.asave_schedule("brewhaus:export", shop.export.s("americas", 1), cron="0 9 * * mon", tz="America/New_York")
    await app.asave_schedule("tiny-kiln:export", shop.export.s("antarctica", 1), cron="30 1 * * *", tz="Asia/Tokyo")
    await app.asave_schedule("leaf-and-cup:reindex", shop.reindex.s("*", "leaf-and-cup"), every=10.5 * 3600)
    await app.arun_schedule("brewhaus:export")
    await app.arun_schedule("tiny-kiln:export")
    await app.apause_schedule("leaf-and-cup:reindex")


async def make_up_history(app):
    """A day of statistics, with a short incident 25 minutes ago."""
    # Queue, task, jobs for each order, seconds to run, and the share of runs that are retried.
    tasks = [
        ("orders", "orders.confirm", 1, 0.08, 0),
        ("payments", "payments.charge", 1, 0.4, 0.02),
        ("emails", "emails.send_receipt", 1, 0.2, 0.01),
        ("webhooks", "webhooks.deliver", 0.5, 0.3, 0.05),
        ("reports", "reports.export", 0.03, 10, 0),
    ]

    def durations(typical):
        return Histogram.of([random.lognormvariate(0, 0.5) * typical for _ in range(30)])

    ledger, now = app.backend.ledger, time.time()
    slots = [(ago, 900) for ago in range(86_400, 3600, -900)] + [(ago, 60) for ago in range(3600, 0, -60)]
    for ago, seconds in [*slots, (0, now % 60)]:
        incident = math.exp(-(((ago - 1500) / 220) ** 2))
        rhythm = 0.65 + 0.35 * math.cos(ago / 86_400 * math.tau) + 0.08 * math.sin(ago / 420)
        orders = ORDERS_A_SECOND * seconds * rhythm * random.uniform(0.93, 1.07) * (1 - 0.35 * incident)
        tallies = {}
        for queue, task, share, typical, flaky in tasks:
            retried = orders * share * flaky * random.uniform(0.4, 1.6) * (1 + 7 * incident)
            wait = durations(random.uniform(0.05, 0.09) + 0.7 * incident)
            failed = int(retried * random.uniform(0.1, 0.4))
            tallies[queue, task] = Tally(int(orders * share), failed, int(retried), 0, durations(typical), wait)
        with mock.patch.object(ledger, "now", mock.AsyncMock(return_value=now - ago)):
            await Deposit(tallies).try_to_store(ledger)


async def run(port):
    import dashboard_shop as shop

    server = Server(Dashboard(shop.app, auth="loopback"), "127.0.0.1", port)
    await make_up_history(shop.app)
    await make_trouble(shop)
    await start_returns(shop)
    await save_schedules(shop)
    workers = [shop.app.worker(id=id, queues=queues, concurrency=slots) for id, (queues, slots) in WORKERS.items()]
    running = [asyncio.create_task(worker.run()) for worker in workers]
    ordering = asyncio.create_task(keep_ordering(shop))
    print(f"The dashboard is at {server.url} (Ctrl-C stops it).", flush=True)
    print(f"A durable job waits for your signal at {server.url}#/job?id=return-46101", flush=True)
    await server.serve()
    ordering.cancel()
    await asyncio.gather(*(worker.stop(timeout=0) for worker in workers), *running)
    await shop.app.aclose()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=5555)
    parser.add_argument("--url", help="a scratch broker, in place of a temporary SQLite file")
    options = parser.parse_args()
    # Jobs here fail on purpose, and the dashboard is the place to read about that.
    logging.getLogger("bullwork").addHandler(logging.NullHandler())
    # uvicorn raises the signal again once it has stopped, which would skip the cleaning up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BULLWORK_URL"] = options.url or f"sqlite:///{folder}/shop.db"
        try:
            asyncio.run(run(options.port))
        except BullworkError as error:
            sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
