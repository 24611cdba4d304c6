"""Turns the API's plain functions into routes: checks their input, and encodes their output."""

from __future__ import annotations

import asyncio
import inspect
import logging
import typing
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from bullwork import BrokerUnavailable, InvalidOption
from bullwork.dashboard.replies import Refusal, json_reply
from bullwork.dashboard.site import Site
from bullwork.serialization import codec

log = logging.getLogger("bullwork.dashboard")

Call = Callable[..., Awaitable[object]]

#: This is shorter than the brokers' own timeouts, so that a page soon says that the broker is down.
READ_TIMEOUT = 4.0
_MOST_BODY = codec.MAX_BYTES + 64 * 1024


def read(path: str, call: Call, site: Site) -> Route:
    shape = _parameters(call)

    async def endpoint(request: Request) -> Response:
        given = {name: value.strip() for name, value in request.query_params.items() if value.strip()}
        try:
            arguments = msgspec.convert(given, shape, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidOption(f"Invalid query: {error}.") from None
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                result = await call(site, **msgspec.structs.asdict(arguments))
        except TimeoutError:
            raise BrokerUnavailable(f"{site.admin.label} did not answer within {READ_TIMEOUT:g} s.") from None
        return result if isinstance(result, Response) else json_reply(result)

    return Route(path, endpoint, methods=["GET"])


def action(path: str, call: Call, site: Site) -> Route:
    shape = _parameters(call)

    async def endpoint(request: Request) -> Response:
        if site.read_only:
            raise Refusal(403, "read_only", "This dashboard is read-only.")
        try:
            arguments = msgspec.structs.asdict(msgspec.json.decode(await _body(request), type=shape))
        except (ValueError, RecursionError) as error:
            raise InvalidOption(f"Invalid request body: {error}.") from None
        result = await call(site, **arguments)
        target = {name: arguments[name] for name in ("task", "queue", "id", "all") if arguments.get(name)}
        log.info("%s asked for %s %.500r: %r", request.client and request.client.host, path, target, result)
        return json_reply(result)

    return Route(path, endpoint, methods=["POST"])


async def _body(request: Request) -> bytes:
    # No form can send this type, so even a browser that sends no Origin cannot be made to act.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "invalid", "Send the body as JSON, with Content-Type: application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BODY:
            raise Refusal(413, "invalid", f"The request is too large; a job's limit is {codec.MAX_BYTES >> 20} MiB.")
    return bytes(body).removeprefix(b"\xef\xbb\xbf")


def _parameters(call: Call) -> type[msgspec.Struct]:
    hints = typing.get_type_hints(call)
    fields: list[Any] = [
        (name, hints[name]) if each.default is each.empty else (name, hints[name], each.default)
        for name, each in inspect.signature(call).parameters.items()
        if each.kind is each.KEYWORD_ONLY
    ]
    return msgspec.defstruct("Parameters", fields, kw_only=True, forbid_unknown_fields=True)
