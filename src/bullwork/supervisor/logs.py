"""The log of `bullwork worker`, for people or as JSON. The app's own logging set-up takes precedence over it."""

from __future__ import annotations

import functools
import json
import logging
import os
import re
import sys
import time
from datetime import UTC, datetime
from typing import TextIO

# C0 and C1 controls, and the characters that reorder or break a line of text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STANDARD_FIELDS = frozenset(vars(logging.LogRecord("", 0, "", 0, "", None, None))) | {"message", "asctime"}
# `getLogger` takes a lock, and a name always gives the same logger.
_logger_named = functools.lru_cache(maxsize=1024)(logging.getLogger)
_COLOURS = {logging.DEBUG: "2", logging.WARNING: "33", logging.ERROR: "31", logging.CRITICAL: "1;31"}


def printable(text: str) -> str:
    """Escapes what could control a terminal, and indents later lines so that none looks like a record."""
    # Nearly all text is printable, and this test is much quicker than the search.
    if not text.replace("\n", " ").isprintable():
        text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.replace("\n", "\n    ")


@functools.lru_cache(maxsize=1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class TextFormatter(logging.Formatter):
    def __init__(self, colour: bool) -> None:
        super().__init__()
        self._colour = colour

    def format(self, record: logging.LogRecord) -> str:
        has_details = record.exc_info or record.exc_text or record.stack_info
        text = super().format(record) if has_details else record.getMessage()
        # The worker's own lines name their job already.
        if not record.name.startswith("bullwork."):
            job_id = getattr(record, "job_id", None)
            job = f" ({getattr(record, 'job_task', None)} {job_id})" if job_id else ""
            text = f"{record.name}{job}: {text}"
        level = f"{record.levelname:<7}"
        if self._colour and record.levelno in _COLOURS:
            level = f"\x1b[{_COLOURS[record.levelno]}m{level}\x1b[0m"
        return f"{_local_time(int(record.created))} {level} [{record.process}] {printable(text)}"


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


class DefaultLog(logging.StreamHandler[TextIO]):
    """Writes to standard error the records that the app has no handler for. `level` and `format` are the command's
    flags, and None where they were not given."""

    def __init__(self, level: str | None, format: str | None) -> None:
        super().__init__(sys.stderr)
        self._given_level, self._given_format = level, format
        colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        self.setFormatter(JsonFormatter() if format == "json" else TextFormatter(colour))
        self.addFilter(self._is_unhandled)

    def stand_by(self) -> None:
        """Logs as the last resort while the app may still set logging up. A handler on the root logger would make the
        app's basicConfig() do nothing."""
        logging.lastResort = self
        if not logging.root.handlers:  # manage.py has applied the project's settings already.
            logging.root.setLevel((self._given_level or "info").upper())
        logging.captureWarnings(True)
        # Otherwise logging gives this logger a NullHandler, which keeps its records from the last resort.
        logging.getLogger("py.warnings").addHandler(self)

    def install(self) -> None:
        """Call it once the app has had its chance to set logging up. From then on the root logger has a handler, so
        `logging.info()` does not call basicConfig() by itself."""
        self.apply_flags()
        logging.getLogger("py.warnings").removeHandler(self)
        logging.root.addHandler(self)

    def apply_flags(self) -> None:
        """Call after code that may have set logging up."""
        if self._given_level is not None:
            for name in ("", "bullwork"):
                logging.getLogger(name).setLevel(self._given_level.upper())
        if self._given_format is not None:
            for handler in logging.root.handlers:
                if _is_console(handler) and _has_basic_format(handler):
                    handler.setFormatter(self.formatter)
        # By default dictConfig() silences every logger that exists by then.
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if name.partition(".")[0] == "bullwork" and isinstance(logger, logging.Logger):
                logger.disabled = False

    def _is_unhandled(self, record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = _logger_named(record.name)
        while logger is not None:
            for handler in logger.handlers:
                # Django adds filtered handlers by itself, which print nothing unless DEBUG is on.
                if self._gives_way_to(handler) and not (logger.name == "django" and handler.filters):
                    return False
            logger = logger.parent
        return True

    def _gives_way_to(self, handler: logging.Handler) -> bool:
        if handler is self or isinstance(handler, logging.NullHandler):
            return False
        # Whoever asks for a format expects the log on the console, even if the app writes it to a file.
        return self._given_format is None or _is_console(handler)


def _is_console(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) in (sys.stdout, sys.stderr)


def _has_basic_format(handler: logging.Handler) -> bool:
    """True after a basicConfig() that chose no format."""
    if type(handler.formatter) is not logging.Formatter:
        return False
    sample = logging.LogRecord("name", logging.INFO, "", 0, "text", None, None)
    try:
        return handler.format(sample) == "INFO:name:text"
    except ValueError:  # Its format has fields of the app's own.
        return False
