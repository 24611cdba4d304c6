"""Live events, as server-sent events."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from starlette.responses import Response, StreamingResponse

from bullwork import BrokerUnavailable, Event
from bullwork.client.events import EventStream
from bullwork.dashboard import views
from bullwork.dashboard.site import Site
from bullwork.support import checks, stop_signals

#: A busy fleet emits far more than anyone can read. The rest are counted.
MOST_A_SECOND = 500
_TICK = 0.25
_KEEP_ALIVE = 15.0
# A stream says this long beforehand that it will end, so that a client can open the next one and miss nothing.
_OVERLAP = 4.0


async def events(
    site: Site,
    *,
    queue: str | None = None,
    task: str | None = None,
    type: str | None = None,
    seconds: float | None = None,
) -> Response:
    length = math.inf if seconds is None else checks.seconds("seconds", seconds)
    frames = _frames(site, site.app.events(type=type, queue=queue, task=task), length)
    return StreamingResponse(frames, media_type="text/event-stream", headers={"x-accel-buffering": "no"})


async def _frames(site: Site, stream: EventStream, length: float) -> AsyncIterator[bytes]:
    asked_at = time.monotonic()
    try:
        with stop_signals.watching():
            async with stream:
                yield b"retry: 250\n" + _frame({}, b"ready")
                last_sent = time.monotonic()
                end = last_sent + length
                warn_at = end - min(_OVERLAP, length / 2)
                while time.monotonic() < end and not (site.closing or stop_signals.came_since(asked_at)):
                    if time.monotonic() > warn_at:
                        warn_at = math.inf
                        yield _frame({}, b"ending")
                    batch, skipped = await _read_for_a_tick(stream)
                    chunk = b"".join(_frame(views.event_view(event, site.masker)) for event in batch)
                    chunk += _frame({"count": skipped}, b"skipped") if skipped else b""
                    if chunk or time.monotonic() > last_sent + _KEEP_ALIVE:
                        last_sent = time.monotonic()
                        yield chunk or b":\n\n"
                    await asyncio.sleep(0)
    except BrokerUnavailable as error:
        yield b"retry: 3000\n" + _frame({"message": str(error)}, b"unavailable")


async def _read_for_a_tick(stream: EventStream) -> tuple[list[Event], int]:
    """The events to send, and how many more there were."""
    batch, skipped, end = list[Event](), 0, time.monotonic() + _TICK
    with suppress(TimeoutError):
        async with asyncio.timeout(_TICK):
            # With a backlog nothing here suspends, so the timeout alone would never fire.
            while time.monotonic() < end:
                event = await anext(stream)
                if len(batch) < MOST_A_SECOND * _TICK:
                    batch.append(event)
                else:
                    skipped += 1
    return batch, skipped


def _frame(content: object, name: bytes = b"") -> bytes:
    return (name and b"event: %s\n" % name) + b"data: %s\n\n" % msgspec.json.encode(content)
