"""The app that the command line's tests point at."""

import os
from decimal import Decimal

from bullwork import App, current

app = App(namespace=os.environ.get("SHOP_NAMESPACE"))


@app.task(name="shop.add")
async def add(x: int, y: int = 0) -> int:
    current().log(f"adding {x}")
    return x + y


@app.task(name="shop.charge")
async def charge(amount: Decimal) -> Decimal:
    return amount


@app.task(name="shop.mail", queue="emails")
async def mail(to: str) -> None:
    raise ValueError(f"no mailbox {to}")


@app.task(name="shop.echo", raw=True)
async def echo(data):
    return data
