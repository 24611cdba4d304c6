"""Publishes many messages in one write, and collects their confirms. The client library would take a task, a lock
and a write for each."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Sequence
from itertools import takewhile

import pamqp.frame
from aiormq import Channel
from aiormq.abc import ChannelFrame
from pamqp.commands import Basic

from bullwork.brokers.rabbitmq.frame_parser import Sieve

# A content header frame of the basic class whose only property is delivery mode 2, persistent.
_header = struct.Struct(">BHIHHQHBB").pack
_body_start = struct.Struct(">BHI").pack
_END = 0xCE


async def publish_batch(channel: Channel, sieve: Sieve, messages: Sequence[tuple[str, bytes]]) -> list[int]:
    """Takes (queue, body) pairs, and a channel with confirms that nobody else is using. Returns the indexes of those
    that RabbitMQ refused or could not route."""
    number, first = channel.number, channel.delivery_tag + 1
    unconfirmed = dict.fromkeys(range(len(messages)))
    refused: set[int] = set()
    returned: set[bytes] = set()
    all_confirmed = asyncio.get_running_loop().create_future()

    def confirm(tag: int, multiple: bool, taken: bool) -> None:
        settled = [tag - first]
        if multiple:
            settled = list(takewhile(lambda index: index <= tag - first, unconfirmed))
        for index in settled:
            unconfirmed.pop(index, None)
        if not taken:
            refused.update(settled)
        if not (unconfirmed or all_confirmed.done()):
            all_confirmed.set_result(None)

    # A message is returned before it is confirmed.
    sieve.publishers[number] = (confirm, lambda _tag, body, _returns: returned.add(body))
    closing = channel.closing
    try:
        channel.delivery_tag += len(messages)
        if not closing.done():
            await channel.write_queue.put(ChannelFrame(_frames(channel, messages), should_close=False))
        await asyncio.wait([all_confirmed, closing], return_when=asyncio.FIRST_COMPLETED)
        if not all_confirmed.done():
            raise (not closing.cancelled() and closing.exception()) or ConnectionError("the channel was closed")
    finally:
        if sieve.publishers.get(number, (None,))[0] is confirm:
            del sieve.publishers[number]
        closing.cancel()
    if returned:
        refused.update(index for index, (_, body) in enumerate(messages) if body in returned)
    return sorted(refused)


def _frames(channel: Channel, messages: Sequence[tuple[str, bytes]]) -> bytes:
    number, most, end = channel.number, channel.max_content_size, bytes([_END])
    methods = {
        queue: pamqp.frame.marshal(Basic.Publish(routing_key=queue, mandatory=True), number)
        for queue in {queue for queue, _ in messages}
    }
    frames = []
    for queue, body in messages:
        frames += [methods[queue], _header(2, number, 15, 60, 0, len(body), 0x1000, 2, _END)]
        for start in range(0, len(body), most):
            part = body[start : start + most]
            frames += [_body_start(3, number, len(part)), part, end]
    return b"".join(frames)
