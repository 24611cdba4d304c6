"""JSON replies, and the status that each error gets."""

from __future__ import annotations

import json
from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from bullwork.errors import (
    BrokerUnavailable,
    BullworkError,
    InvalidArguments,
    InvalidOption,
    JobConflict,
    JobNotFound,
    Unsupported,
)

_STATUSES = (
    (InvalidOption | InvalidArguments, 400, "invalid"),
    (JobNotFound, 404, "not_found"),
    (JobConflict, 409, "conflict"),
    (Unsupported, 501, "unsupported"),
    (BrokerUnavailable, 503, "broker_unavailable"),
)


class Refusal(BullworkError):
    """A request that the dashboard itself turns down."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None, **details: object
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers
        self.details = details


def json_reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Unlike msgspec, json escapes the lone surrogates that stand for bytes in a name that is not UTF-8.
    body = json.dumps(msgspec.to_builtins(content), separators=(",", ":"))
    return Response(body, status, headers, "application/json")


def error_reply(error: BullworkError) -> Response:
    if isinstance(error, Refusal):
        return json_reply({"error": error.code, "message": str(error), **error.details}, error.status, error.headers)
    status, code = next(((status, code) for kind, status, code in _STATUSES if isinstance(error, kind)), (500, "error"))
    return json_reply({"error": code, "message": str(error)}, status)
