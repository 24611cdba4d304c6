"""Waiting on jobs and events."""

import asyncio

from tests.support.waiting import auntil


async def reaches(job, state):
    """The job's snapshot, once it is in this state."""

    async def snapshot():
        info = await job.ainfo()
        return info.state == state and info

    return await auntil(snapshot)


async def events_until(stream, last_type, count=1):
    seen = []
    async with asyncio.timeout(30):
        while sum(event.type == last_type for event in seen) < count:
            seen.append(await anext(stream))
    return seen
