"""The frames that bullwork reads and writes itself agree with the client library's."""

import asyncio
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from pamqp.body import ContentBody
from pamqp.commands import Basic, Queue
from pamqp.frame import marshal
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

from bullwork.brokers.rabbitmq import batch
from bullwork.brokers.rabbitmq.frame_parser import Sieve


def content(body, channel, **properties):
    parts = [ContentBody(body[start : start + 10]) for start in range(0, len(body), 10)]
    return [marshal(frame, channel) for frame in (ContentHeader(0, len(body), Basic.Properties(**properties)), *parts)]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.binary(max_size=35), st.integers(0, 3)), max_size=5), st.integers(1, 200))
def test_deliveries_come_out_whole_however_the_bytes_are_cut(messages, chunk_size):
    others = marshal(Heartbeat(), 0) + marshal(Queue.DeclareOk("q", 1, 0), 2)
    frames = []
    for tag, (body, returns) in enumerate(messages):
        headers = {"x-delivery-count": returns} if returns else None
        frames += [marshal(Basic.Deliver("ctag", tag, False, "", "q"), 1), *content(body, 1, headers=headers)]
    stream = others.join(frames)
    chunks = [stream[start : start + chunk_size] for start in range(0, len(stream), chunk_size)]

    async def read(_):
        return chunks.pop(0) if chunks else b""

    async def sift():
        sieve, received = Sieve(), []
        sieve.receivers[1] = lambda *delivery: received.append(delivery)
        await sieve.run(SimpleNamespace(read=read))
        return received, await sieve.rest.read()

    expected = [(tag, *message) for tag, message in enumerate(messages)]
    assert asyncio.run(sift()) == (expected, others * max(len(frames) - 1, 0))


@settings(max_examples=30)
@given(st.binary(max_size=35))
def test_a_published_message_is_persistent_and_mandatory(body):
    expected = [marshal(Basic.Publish(routing_key="q", mandatory=True), 3), *content(body, 3, delivery_mode=2)]
    assert batch._frames(SimpleNamespace(number=3, max_content_size=10), [("q", body)]) == b"".join(expected)
