"""How a job ended, when it did not succeed, as a value for other jobs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from bullwork.model.message import REVOKED_ERROR, ErrorInfo, Reason, Record, State
from bullwork.serialization import codec, tagged

# A job may be given several failures, and all of them must fit in its data.
_MOST_DATA = codec.MAX_BYTES // 16


# Stored notes name this class by its module, so it cannot move.
class Failure(tagged.Tagged, frozen=True):
    """Describes a job that did not succeed.

    An `on_error` handler is given one. In a group that allows failures, one takes the place of a failed member's
    result.
    """

    job_id: str
    task: str
    #: The job's arguments as plain JSON values. None if they are not JSON, or are over 1 MiB.
    data: Any
    #: `failure` or `revoked`.
    state: State
    reason: Reason
    error: ErrorInfo


def encode_failure(record: Record) -> bytes:
    message, error = record.message, record.error or REVOKED_ERROR
    failure = Failure(message.id, message.task, None, record.state, record.reason or Reason.ERROR, error)
    if len(message.data) <= _MOST_DATA:
        with suppress(codec.CodecError):
            return tagged.encode(replace(failure, data=codec.decode(message.data)))
    return tagged.encode(failure)
