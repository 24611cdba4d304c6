"""The log of `bullwork worker`, for people or as JSON. Every one of its processes writes to standard error."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime

# C0 and C1 controls, and the characters that reorder or break a line of text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_COLOURS = {logging.DEBUG: "2", logging.WARNING: "33", logging.ERROR: "31", logging.CRITICAL: "1;31"}


def printable(text: str) -> str:
    """Text that cannot steer a terminal. Its later lines are indented, so none can pass for a record."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", "\n    ")


class TextFormatter(logging.Formatter):
    def __init__(self, colour: bool) -> None:
        super().__init__()
        self._colour = colour

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        # The worker's own lines name their job already.
        if not record.name.startswith("bullwork."):
            job_id = getattr(record, "job_id", None)
            job = f" ({getattr(record, 'job_task', None)} {job_id})" if job_id else ""
            text = f"{record.name}{job}: {text}"
        level = f"{record.levelname:<7}"
        if self._colour and record.levelno in _COLOURS:
            level = f"\x1b[{_COLOURS[record.levelno]}m{level}\x1b[0m"
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level} [{record.process}] {printable(text)}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if exception := (self.formatException(record.exc_info) if record.exc_info else record.exc_text):
            entry["exception"] = exception
        if record.stack_info:
            entry["stack"] = record.stack_info
        extras = {
            name: value
            for name, value in vars(record).items()
            if value is not None and name not in _STANDARD_FIELDS and name not in entry
        }
        try:
            return json.dumps(entry | extras, default=str, allow_nan=False)
        except (TypeError, ValueError):
            return json.dumps(entry | {str(name): str(value) for name, value in extras.items()})


def configure(level: str, format: str) -> logging.Handler:
    handler = logging.StreamHandler(sys.stderr)
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    handler.setFormatter(JsonFormatter() if format == "json" else TextFormatter(colour))
    logging.root.addHandler(handler)
    logging.root.setLevel(level.upper())
    logging.getLogger("bullwork").setLevel(level.upper())
    logging.captureWarnings(True)
    return handler


def defer_to_app(ours: logging.Handler) -> None:
    """Call once the app is imported, since it may have set logging up in its own way."""
    for handler in logging.root.handlers:
        if handler is not ours and getattr(handler, "stream", None) in (sys.stdout, sys.stderr):
            logging.root.removeHandler(ours)
            break
    # By default dictConfig() silences every logger that exists by then.
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "bullwork" and isinstance(logger, logging.Logger):
            logger.disabled = False
