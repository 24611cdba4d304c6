"""Tasks for the gevent tests. The environment says where they are stored."""

import json
import os

import bullwork

app = bullwork.App(**json.loads(os.environ["SETUP"]))


@app.task(name="add")
async def add(x: int, y: int) -> int:
    return x + y


@app.task(name="total")
async def total(numbers: list[int]) -> int:
    return sum(numbers)
