"""The background work of an imaginary shop, for dashboard_demo.py. Its tasks only sleep, and some fail."""

import asyncio
import random
from dataclasses import dataclass
from datetime import timedelta

from bullwork import App, Backoff, Signal, chain, chord, current

app = App(namespace="shop", default_queue="orders")


class CardDeclined(Exception):
    pass


@dataclass
class Decision:
    approved: bool


decision = Signal("decision", Decision)


async def work(typical):
    await asyncio.sleep(random.lognormvariate(0, 0.5) * typical)


@app.task(name="orders.confirm")
async def confirm(order_id: int, items: list[str]) -> dict[str, int]:
    await work(0.08)
    return {"order_id": order_id, "reserved": len(items)}


@app.task(name="payments.charge", queue="payments", retries=2, backoff=Backoff.fixed(1))
async def charge(order_id: int, cents: int, card_token: str) -> str:
    current().log(f"Charging {cents / 100:.2f} EUR to {card_token}")
    await work(0.4)
    if order_id % 53 == 0:
        current().log("The bank answered: insufficient funds")
        raise CardDeclined(f"card {card_token} was declined for order {order_id}")
    return f"ch_{order_id:x}"


@app.task(name="emails.send_receipt", queue="emails", retries=3)
async def send_receipt(to: str, order_id: int) -> None:
    await work(0.2)
    if random.random() < 0.02:
        raise ConnectionResetError("the mail server closed the connection")


@app.task(name="emails.ask_for_review", queue="emails")
async def ask_for_review(to: str) -> None:
    await work(0.2)


@app.task(name="webhooks.deliver", queue="webhooks", order_key="url", retries=3, backoff=Backoff.exponential(20))
async def deliver(url: str, event: dict[str, int | str], headers: dict[str, str]) -> int:
    await work(0.3)
    if "legacy" in url:
        raise ConnectionError(f"503 Service Unavailable from {url}")
    return 204


@app.task(name="reports.export", queue="reports")
async def export(region: str, pages: int = 45) -> int:
    for page in range(1, pages + 1):
        await work(0.8)
        current().progress({"done": page, "total": pages})
        current().log(f"Wrote page {page} for {region}")
    if region in ("antarctica", "atlantis"):
        raise LookupError(f"no tax table for {region}")
    return pages * 500


@app.task(name="reports.close_books", queue="reports")
async def close_books() -> None:
    await work(0.5)


@app.task(name="reports.merge", queue="reports")
async def merge(rows: list[int]) -> int:
    await work(1)
    return sum(rows)


@app.task(name="reports.publish", queue="reports")
async def publish(rows: int) -> str:
    await work(1)
    return f"{rows} rows"


@app.task(name="search.reindex", queue="search", fair_key="seller")
async def reindex(sku: str, seller: str | None = None) -> None:
    await work(0.05)


@app.step(name="returns.inspect")
async def inspect(order_id: int) -> dict[str, str | int]:
    await work(0.3)
    return {"condition": "opened", "cents": 1000 + order_id % 9000}


@app.step(name="returns.refund")
async def refund(order_id: int, cents: int) -> str:
    await work(0.4)
    return f"re_{order_id:x}"


@app.task(name="returns.handle", durable=True, retries=2, time_limit=90)
async def handle_return(order_id: int, to: str) -> str | None:
    await current().acall(send_receipt.si(to, order_id))
    await current().asleep(2)
    found = await inspect(order_id)
    answer = await current().areceive(decision, timeout=timedelta(days=3))
    return await refund(order_id, found["cents"]) if answer.approved else None


def sales_report(*regions, pages=45):
    return chain(close_books.si(), chord([export.si(region, pages) for region in regions], merge.s()), publish.s())


app.schedule("sales-report", sales_report("europe", "americas", "asia"), every=45)
app.schedule("nightly-export", export.s("all", 40), cron="30 2 * * *", tz="Europe/Berlin")
app.schedule("warm-the-index", reindex.s("*"), cron="*/15 * * * *")
