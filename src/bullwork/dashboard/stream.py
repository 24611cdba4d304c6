"""Live events, as server-sent events."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator

import msgspec
from starlette.responses import Response, StreamingResponse

from bullwork import BrokerUnavailable, Event
from bullwork.dashboard import views
from bullwork.dashboard.site import Site
from bullwork.support import checks

#: A busy fleet emits far more than anyone can read. The rest are counted.
MOST_A_SECOND = 500
_TICK = 0.25
_KEEP_ALIVE = 15.0


async def events(
    site: Site,
    *,
    queue: str | None = None,
    task: str | None = None,
    type: str | None = None,
    seconds: float | None = None,
) -> Response:
    types = None if type is None else {name.strip().lower() for name in type.split(",")}
    end = math.inf if seconds is None else time.monotonic() + checks.seconds("seconds", seconds)

    def is_wanted(event: Event) -> bool:
        return queue in (None, event.queue) and task in (None, event.task) and (types is None or event.type in types)

    async def frames() -> AsyncIterator[bytes]:
        try:
            async with site.app.events() as stream:
                yield b"retry: 250\nevent: ready\ndata: {}\n\n"
                last_sent = time.monotonic()
                while time.monotonic() < end and not site.closing:
                    batch, skipped, tick_end = list[Event](), 0, time.monotonic() + _TICK
                    try:
                        async with asyncio.timeout(_TICK):
                            # With a backlog nothing here suspends, so the timeout alone would never fire.
                            while time.monotonic() < tick_end:
                                if is_wanted(event := await anext(stream)):
                                    if len(batch) < MOST_A_SECOND * _TICK:
                                        batch.append(event)
                                    else:
                                        skipped += 1
                    except TimeoutError:
                        pass
                    chunk = b"".join(_frame(views.event_view(event, site.masker)) for event in batch)
                    chunk += _frame({"count": skipped}, b"skipped") if skipped else b""
                    if chunk or time.monotonic() > last_sent + _KEEP_ALIVE:
                        last_sent = time.monotonic()
                        yield chunk or b":\n\n"
                    await asyncio.sleep(0)
        except BrokerUnavailable as error:
            yield b"retry: 3000\n" + _frame({"message": str(error)}, b"unavailable")

    return StreamingResponse(frames(), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


def _frame(content: object, name: bytes = b"") -> bytes:
    return (name and b"event: %s\n" % name) + b"data: %s\n\n" % msgspec.json.encode(content)
