"""What bullwork declares in RabbitMQ, and the format of its messages. No I/O."""

from __future__ import annotations

import functools
import hashlib
import math
import os
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from bullwork.model.message import NO_OPTIONS, ErrorInfo, FailedAttempt, Message, Options, Reason, Record, State
from bullwork.model.transitions import Finish

VERSION = 1
# Version 1 keeps a message's stamp under this key of `options.native`.
_STAMP = "copy"

Headers = dict[Any, Any] | None
#: Marks a message that was forwarded with its old body, because the new one was too large. In a dead letter it holds
#: the ending, which fits there because RabbitMQ limits only the body.
_OUTGROWN_HEADER = "bullwork-outgrown-1"

_QUORUM: dict[str, Any] = {
    "x-queue-type": "quorum",
    # The worker decides when a job has been delivered too often. Without a limit, RabbitMQ 4 drops a message
    # after 20 deliveries, and 3.10 returns messages to the back of the queue.
    "x-delivery-limit": 2**31 - 1,
}
# RabbitMQ applies this from 3.12 on. The default of 30 minutes would take long jobs from their workers.
_LONG_ACK_TIMEOUT = {"x-consumer-timeout": 2**32 - 1}

# The delay queue of level n holds each message for 2**n seconds, from 1/32 s up to 36 hours. All the messages of a
# delay queue have the same TTL, so none waits behind a longer one.
_LOWEST_LEVEL, _HIGHEST_LEVEL = -5, 17
_OVERSHOOT = 2.0**_LOWEST_LEVEL


class Spec(NamedTuple):
    """One AMQP queue."""

    name: str
    arguments: dict[str, Any]
    #: Its `RegistryEntry` as JSON, if it has one.
    entry: bytes | None = None
    is_delay_queue: bool = False


class Outgoing(NamedTuple):
    """A message to publish, and the queue that it goes to."""

    spec: Spec
    body: bytes
    headers: Headers = None


class RegistryEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """Records that a queue, or one of its delay queues, exists. AMQP cannot list queues."""

    v: int
    queue: str
    delay_level: int | None = msgspec.field(default=None, name="rung")


class Layout:
    def __init__(self, namespace: str) -> None:
        # Without dots, no namespace is the start of another. RabbitMQ keeps "amq." for itself.
        self._prefix = "#61mq" if namespace == "amq" else _escaped(namespace, 60).replace(".", "#2E")
        self.registry = Spec(f"{self._prefix}.@queues", _QUORUM)

    def main(self, queue: str) -> Spec:
        return Spec(self._name(queue), _QUORUM | _LONG_ACK_TIMEOUT, msgspec.json.encode(RegistryEntry(VERSION, queue)))

    def front(self, queue: str) -> Spec:
        return Spec(f"{self._name(queue)}@front", _QUORUM | _LONG_ACK_TIMEOUT)

    def pause(self, queue: str) -> Spec:
        """It holds a message while the queue is paused."""
        return Spec(f"{self._name(queue)}@paused", _QUORUM)

    def dead(self, queue: str) -> Spec:
        return Spec(f"{self._name(queue)}@dead", self._leading_to(queue))

    def delay(self, queue: str, level: int) -> Spec:
        ttl = math.ceil(2.0**level * 1000)
        arguments = self._leading_to(queue) | {"x-message-ttl": ttl}
        entry = msgspec.json.encode(RegistryEntry(VERSION, queue, level))
        return Spec(f"{self._name(queue)}@delay.{ttl}", arguments, entry, is_delay_queue=True)

    def scratch(self) -> Spec:
        return Spec(f"{self._prefix}.@scratch.{os.urandom(6).hex()}", _QUORUM | {"x-expires": 60_000})

    def clock(self) -> Spec:
        """It dead-letters to itself. It is exclusive, and lasts for one reading of the server's clock."""
        arguments = {"x-queue-type": "classic", "x-dead-letter-exchange": ""}
        return Spec(f"{self._prefix}.@clock.{os.urandom(6).hex()}", arguments)

    def outgrown(self, queue: str, refused: Outgoing, original: bytes) -> Outgoing:
        """What to send in place of a message that is too large. A job that has not ended goes back to a worker, with a
        fault, and the worker decides how it ends."""
        if (dead := _read(queue, refused.body)[1]) is None:
            return Outgoing(self.front(queue), original, {_OUTGROWN_HEADER: ""})
        if dead.error is not None:
            dead.error = ErrorInfo(dead.error.type[:200], f"{dead.error.message[:1000]} ({_SHORTENED})")
        return Outgoing(refused.spec, original, {_OUTGROWN_HEADER: _encode(dead).decode()})

    def exchange(self, channel: str) -> str:
        return f"{self._prefix}.@{_escaped(channel, 50)}"

    def _name(self, queue: str) -> str:
        return f"{self._prefix}.{_escaped(queue, 120)}"

    def _leading_to(self, queue: str) -> dict[str, Any]:
        return _QUORUM | {
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": self._name(queue),
            # Without both of these, RabbitMQ forgets a message before the next queue has confirmed it.
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }


@functools.lru_cache(maxsize=1024)
def _escaped(name: str, longest: int) -> str:
    """Returns the name in the characters and length that AMQP allows."""
    text = quote(name, safe=":").replace("~", "%7E").replace("%", "#")
    if len(text) > longest or len(text) + 2 * text.count(".") > longest:
        return f"{text[:16]}#{hashlib.sha256(name.encode()).hexdigest()[:24]}"
    return text


def delay_level(wait: float) -> int:
    """The longest delay queue that exceeds the wait by at most 1/32 s. Shorter ones make up the rest of the wait."""
    return min(max(math.floor(math.log2(wait + _OVERSHOOT)), _LOWEST_LEVEL), _HIGHEST_LEVEL)


def substitute_level(level: int) -> int:
    """The delay queue to use if that one has failed. It is the next shorter one, if there is any."""
    return level - 1 if level > _LOWEST_LEVEL else level + 1


class _Ending(msgspec.Struct, omit_defaults=True):
    at: float
    queue: str
    error: ErrorInfo | None = None
    reason: Reason | None = None


class _Head(msgspec.Struct, omit_defaults=True, gc=False):
    """The first line of a message's body. The rest is the job's data."""

    v: int
    id: str
    task: str
    enqueued_at: float
    options: Options = NO_OPTIONS
    eta: float | None = None
    retries: int = 0
    redeliveries: int = 0
    requeues: int = 0
    history: tuple[FailedAttempt, ...] | None = None
    dead: _Ending | None = None


_OUTGROWN = "with its error added, the job was larger than RabbitMQ's max_message_size"
_SHORTENED = "its traceback and attempts did not fit RabbitMQ's max_message_size"

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_Head).decode


def encode(message: Message, death: Finish | None = None, now: float = 0.0) -> bytes:
    options = NO_OPTIONS if message.options == NO_OPTIONS else message.options
    if message.stamp is not None:
        options = replace(options, native={_STAMP: message.stamp})
    head = _Head(
        VERSION, message.id, message.task, message.enqueued_at, options, message.eta, message.retries,
        message.redeliveries, message.requeues, message.history or None,
    )  # fmt: skip
    if death is not None:
        head.dead = _Ending(now, death.dead_letter or "", death.error, death.reason)
    return b"\n".join((_encode(head), message.data))


def decode(queue: str, body: bytes, headers: Headers = None) -> Message:
    """Decodes a message of a main or front queue. It never raises: an unreadable message gets a fault."""
    message, dead = _read(queue, body)
    if headers and _OUTGROWN_HEADER in headers and (dead := _ending_in(headers)) is None:
        return replace(message, eta=None, options=replace(message.options, fault=_OUTGROWN))
    if dead is None:
        return message
    # A replay moves a dead letter as it is, so that RabbitMQ can do it in one step.
    if not message.task:
        return _read(queue, message.data)[0]
    options = replace(message.options, fault=None)
    return Message(message.id, message.task, queue, message.data, message.enqueued_at, options)


def decode_dead(queue: str, body: bytes, headers: Headers = None) -> Record:
    message, dead = _read(queue, body)
    # Earlier releases stored no ending with an outgrown job.
    dead = (
        _ending_in(headers) or dead or _Ending(0, "dead_letter", ErrorInfo("TooLarge", _OUTGROWN), Reason.INVALID_DATA)
    )
    return Record(message, State.FAILURE, None, dead.error, dead.reason, dead.queue, finished_at=dead.at)


def own_headers(headers: Headers) -> Headers:
    return {_OUTGROWN_HEADER: headers[_OUTGROWN_HEADER]} if headers and _OUTGROWN_HEADER in headers else None


def _ending_in(headers: Headers) -> _Ending | None:
    try:
        return msgspec.json.decode(headers[_OUTGROWN_HEADER], type=_Ending) if headers else None
    except (KeyError, TypeError, ValueError, RecursionError):
        return None


def _read(queue: str, body: bytes) -> tuple[Message, _Ending | None]:
    line, _, data = body.partition(b"\n")
    try:
        head = _decode(line)
        if head.v != VERSION:
            raise ValueError(f"it has format {head.v}, and this bullwork knows only {VERSION}")
    except (ValueError, RecursionError) as error:
        # The id depends on the bytes alone, so that a redelivery is the same job.
        id, fault = f"unreadable-{hashlib.sha256(body).hexdigest()[:20]}", f"its message cannot be read: {error}"
        return Message(id, "", queue, body, 0.0, Options(fault=fault)), None
    message = Message(
        head.id, head.task, queue, data, head.enqueued_at, head.options, "", head.eta, head.retries,
        head.redeliveries, head.requeues, head.history or (),
    )  # fmt: skip
    if head.options.native is not None:
        message.options = replace(head.options, native=None)
        match head.options.native.get(_STAMP):
            case [str(store), int(generation)]:
                message.stamp = (store, generation)
    return message, head.dead
