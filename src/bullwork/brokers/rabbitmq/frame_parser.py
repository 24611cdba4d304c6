"""Takes deliveries and confirms out of a connection's bytes, and leaves the other frames to the client library.

The library starts a task for each delivery and parses it field by field, which costs more than all the rest of a
no-op job.
"""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Callable

import pamqp.frame
from pamqp.header import ContentHeader

#: Takes a delivery's tag, its body, and how often RabbitMQ has had it back from a consumer.
Receiver = Callable[[int, bytes, int], None]
#: Takes a confirm's tag, whether it covers all earlier tags, and whether the messages were taken.
Confirmer = Callable[[int, bool, bool], None]

_METHOD, _HEADER, _BODY, _HEARTBEAT = 1, 2, 3, 8
_FRAME = struct.Struct(">BHI").unpack_from
_CONTENT = struct.Struct(">4xQH").unpack_from
_TAG = struct.Struct(">Q").unpack_from
_FRAME_HEADER_SIZE = 7
_BASIC_DELIVER = b"\x00\x3c\x00\x3c"
_RETURN, _ACK, _NACK = b"\x00\x3c\x00\x32", b"\x00\x3c\x00\x50", b"\x00\x3c\x00\x78"
_CLOSE, _BLOCKED, _UNBLOCKED = b"\x00\x0a\x00\x32", b"\x00\x0a\x00\x3c", b"\x00\x0a\x00\x3d"
_HAS_HEADERS = 0x2000
_CHUNK = 256 * 1024


def returns_of(header: ContentHeader) -> int:
    count = (header.properties.headers or {}).get("x-delivery-count")
    return count if isinstance(count, int) else 0


class _Partial:
    __slots__ = ("missing", "parts", "receiver", "returns", "tag")

    def __init__(self, receiver: Receiver, tag: int) -> None:
        self.receiver, self.tag = receiver, tag
        self.missing = self.returns = 0
        self.parts: list[bytes] = []


class Sieve:
    def __init__(self) -> None:
        #: By channel number.
        self.receivers: dict[int, Receiver] = {}
        #: By channel number, with the receiver of returned messages.
        self.publishers: dict[int, tuple[Confirmer, Receiver]] = {}
        #: What the library reads.
        self.rest = asyncio.StreamReader()
        #: What the library does not tell: whether the server is blocking publishers, and why it hung up.
        self.is_blocked = False
        self.close_code = 0
        self.chunks_read = 0
        self._partials: dict[int, _Partial] = {}

    async def run(self, source: asyncio.StreamReader) -> None:
        try:
            pending = b""
            while chunk := await source.read(_CHUNK):
                self.chunks_read += 1
                pending = self._sift(pending + chunk)
        finally:
            self.rest.feed_eof()

    def _sift(self, data: bytes) -> bytes:
        """Returns the start of a frame that has not all come yet."""
        at = 0
        while len(data) - at > _FRAME_HEADER_SIZE:
            kind, channel, size = _FRAME(data, at)
            if kind not in (_METHOD, _HEADER, _BODY, _HEARTBEAT):
                raise ConnectionError("the server does not speak AMQP 0-9-1")
            start = at + _FRAME_HEADER_SIZE
            if (end := start + size + 1) > len(data):
                break
            if kind == _METHOD and channel in self.receivers and data.startswith(_BASIC_DELIVER, start):
                # The delivery tag follows the consumer tag, which starts with its length.
                self._partials[channel] = _Partial(self.receivers[channel], _TAG(data, start + 5 + data[start + 4])[0])
            elif kind == _METHOD and channel in self.publishers and data.startswith((_ACK, _NACK, _RETURN), start):
                confirm, take_back = self.publishers[channel]
                if data.startswith(_RETURN, start):
                    self._partials[channel] = _Partial(take_back, 0)
                else:
                    confirm(_TAG(data, start + 4)[0], bool(data[start + 12] & 1), data.startswith(_ACK, start))
            elif kind != _METHOD and (partial := self._partials.get(channel)) is not None:
                if kind == _HEADER:
                    partial.missing, flags = _CONTENT(data, start)
                    if flags & _HAS_HEADERS:
                        partial.returns = _returns_in(data[at:end])
                else:
                    partial.parts.append(data[start : end - 1])
                    partial.missing -= size
                if partial.missing <= 0:
                    del self._partials[channel]
                    partial.receiver(partial.tag, b"".join(partial.parts), partial.returns)
            else:
                if kind == _METHOD and channel == 0:
                    self._note(data[start:end])
                self.rest.feed_data(_readable_header(data[at:end]) if kind == _HEADER else data[at:end])
            at = end
        return data[at:]

    def _note(self, method: bytes) -> None:
        if method.startswith((_BLOCKED, _UNBLOCKED)):
            self.is_blocked = method.startswith(_BLOCKED)
        elif method.startswith(_CLOSE):
            self.close_code = int.from_bytes(method[4:6])


def _readable_header(frame: bytes) -> bytes:
    """Drops the properties of a message that was asked for singly, if the library would end the connection on them."""
    try:
        pamqp.frame.unmarshal(frame)
    except Exception:
        body_size = _CONTENT(frame, _FRAME_HEADER_SIZE)[0]
        return pamqp.frame.marshal(ContentHeader(body_size=body_size), _FRAME(frame)[1])
    return frame


def _returns_in(frame: bytes) -> int:
    try:
        header = pamqp.frame.unmarshal(frame)[2]
    except Exception:  # A foreign message's properties can be anything, and must not end the connection.
        return 0
    return returns_of(header) if isinstance(header, ContentHeader) else 0
