"""Tells whether the caller is in a web request or a job. What it declares there reaches no other process."""

from __future__ import annotations

import inspect
import threading

from bullwork.model.context import running_job


def is_serving() -> bool:
    """Looks through the call stack for the frames of a web server or a worker.

    The top level of a module does not count, even if a request or a job imports it, since workers may import it too.
    """
    frame, is_in_job = inspect.currentframe(), running_job.get() is not None
    while frame is not None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name == "<module>":
            return is_in_job and module == "__main__"
        # The search stops at the worker, since a module further up started the worker and was not imported by the job.
        if is_in_job and module.startswith("bullwork.worker."):
            return True
        arguments = code.co_varnames[: code.co_argcount]
        if "start_response" in arguments or module.startswith(("aiohttp.web_protocol", "tornado.web")):
            return True
        if "scope" in arguments and "receive" in arguments:
            scope = frame.f_locals.get("scope")
            return isinstance(scope, dict) and scope.get("type") in ("http", "websocket")
        # Under ASGI, Django and Starlette run a `def` view in a thread, apart from the frames of its request.
        if (module, code.co_name) == ("asgiref.sync", "thread_handler"):
            return True
        frame = frame.f_back
    return is_in_job or threading.current_thread().name == "AnyIO worker thread"
