"""A FastAPI service that enqueues a job, reports its progress and mounts the dashboard.

In this folder, in two terminals:

    bullwork worker fastapi_app:jobs
    DASHBOARD_PASSWORD=choose-one uvicorn fastapi_app:api

Then POST {"title": "Sales", "pages": 20} to /reports and follow the reply's Location. Add /events to it for a stream
of the report's progress (`curl -N`, or a browser's EventSource). The dashboard is at /dashboard/, for the user admin.
"""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from bullwork import App, BrokerUnavailable, JobInfo, JobNotFound, State, current
from bullwork.dashboard import BasicAuth, Dashboard

jobs = App()


class Order(BaseModel):
    title: str = Field(max_length=200)
    pages: int = Field(ge=1, le=1000)


class Report(BaseModel):
    title: str
    words: int


class Status(BaseModel):
    id: str
    state: State
    progress: Any = None
    report: Report | None = None


@jobs.task(name="reports.build", queue="default", retries=2)
async def build_report(order: Order) -> Report:
    for page in range(1, order.pages + 1):
        await asyncio.sleep(0.1)
        current().progress({"done": page, "total": order.pages})
    return Report(title=order.title, words=300 * order.pages)


@asynccontextmanager
async def lifespan(api: FastAPI):
    yield
    await jobs.aclose()


api = FastAPI(lifespan=lifespan)
if password := os.environ.get("DASHBOARD_PASSWORD"):
    api.mount("/dashboard", Dashboard(jobs, auth=BasicAuth("admin", password)))


@api.post("/reports", status_code=202)
async def order_report(order: Order, request: Request, response: Response) -> Status:
    job = await build_report.adelay(order)
    response.headers["Location"] = str(request.url_for("read_report", id=job.id))
    return Status(id=job.id, state=State.PENDING)


@api.get("/reports/{id}")
async def read_report(id: str) -> Status:
    return status_of(await find_report(id))


@api.get("/reports/{id}/events")
async def follow_report(id: str) -> StreamingResponse:
    await find_report(id)

    async def events():
        # A server waits for open streams when it stops, so each is short. An EventSource connects again by itself.
        with suppress(TimeoutError):
            async for info in jobs.job(id, queue="default").watch(timeout=10):
                yield f"data: {status_of(info).model_dump_json()}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


async def find_report(id: str) -> JobInfo:
    try:
        info = await jobs.job(id, queue="default").ainfo()
    except JobNotFound:
        info = None
    # Other tasks' jobs share the queue, and are none of this endpoint's business.
    if info is None or info.task != build_report.name:
        raise HTTPException(404, "There is no such report.")
    return info


def status_of(info: JobInfo) -> Status:
    return Status(id=info.id, state=info.state, progress=info.progress, report=info.value)


@api.exception_handler(BrokerUnavailable)
async def try_again_later(request: Request, error: BrokerUnavailable) -> JSONResponse:
    return JSONResponse({"detail": "Reports are unavailable for a moment."}, 503, {"Retry-After": "5"})
