"""A FastAPI shop that writes an order and its job in one SQLAlchemy transaction.

It needs fastapi, uvicorn, sqlalchemy[asyncio] and aiosqlite. In this folder, in two terminals:

    uvicorn fastapi_sqlalchemy:api
    bullwork worker fastapi_sqlalchemy:jobs

Then POST {"item": "teapot", "quantity": 2} to /orders and follow the reply's Location. The shop has ten teapots. An
order for more is rolled back, and its job with it.

Everything is kept in shop.db. For PostgreSQL, install bullwork[postgres] and give both commands
DATABASE_URL=postgresql://user@host/database.
"""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import make_url, update
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from bullwork import App

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///shop.db")
ASYNC_DRIVERS = {"sqlite": "sqlite+aiosqlite", "postgresql": "postgresql+psycopg"}

url = make_url(DATABASE_URL)
engine = create_async_engine(url.set(drivername=ASYNC_DRIVERS[url.get_backend_name()]))
sessions = async_sessionmaker(engine, expire_on_commit=False)


@asynccontextmanager
async def worker_lifespan():
    yield
    await engine.dispose()


# The queue is in the database that holds the orders, so that one commit covers both.
jobs = App(DATABASE_URL, lifespan=worker_lifespan)


class Base(DeclarativeBase):
    pass


class Stock(Base):
    __tablename__ = "stock"
    item: Mapped[str] = mapped_column(primary_key=True)
    remaining: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    quantity: Mapped[int]
    confirmed: Mapped[bool] = mapped_column(default=False)


class NewOrder(BaseModel):
    item: str = Field(pattern=r"^[\w ]{1,100}$")
    quantity: int = Field(ge=1, le=1000)


class OrderStatus(NewOrder, from_attributes=True):
    id: int
    confirmed: bool


@jobs.task(name="orders.confirm", retries=5)
async def confirm(order_id: int) -> None:
    async with sessions.begin() as session:
        # The row is always there, because the job became visible in the same commit.
        order = await session.get_one(Order, order_id)
        order.confirmed = True


@asynccontextmanager
async def lifespan(api: FastAPI):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with sessions.begin() as session:
        if await session.get(Stock, "teapot") is None:
            session.add(Stock(item="teapot", remaining=10))
    yield
    await jobs.aclose()
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


@api.post("/orders", status_code=201)
async def place_order(wanted: NewOrder, request: Request, response: Response) -> OrderStatus:
    async with sessions.begin() as session:
        session.add(order := Order(item=wanted.item, quantity=wanted.quantity))
        await session.flush()  # This gives the order its id.
        await confirm.using(connection=session).adelay(order.id)

        taken = await session.execute(
            update(Stock)
            .where(Stock.item == order.item, Stock.remaining >= order.quantity)
            .values(remaining=Stock.remaining - order.quantity)
        )
        if not taken.rowcount:
            raise HTTPException(409, "That is not in stock.")
    response.headers["Location"] = str(request.url_for("read_order", id=order.id))
    return OrderStatus.model_validate(order)


@api.get("/orders/{id}")
async def read_order(id: int) -> OrderStatus:
    async with sessions() as session:
        order = await session.get(Order, id) if 0 < id < 2**31 else None
    if order is None:
        raise HTTPException(404, "There is no such order.")
    return OrderStatus.model_validate(order)
