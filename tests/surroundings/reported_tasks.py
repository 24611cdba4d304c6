"""Every kind of failure, reported by the documented Sentry recipe and by OpenTelemetry to files in this folder."""

import asyncio
import contextlib
import functools
import json
import logging
import os
import time
from pathlib import Path

import sentry_sdk
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from bullwork import App, Backoff, Reject, Retry, current
from bullwork.integrations import otel

app = App()


def note(file, entry):
    with open(file, "a") as notes:
        notes.write(json.dumps(entry) + "\n")


class ToFile(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            errors = event.get("exception", {}).get("values", [])
            frames = errors[-1].get("stacktrace", {}).get("frames", []) if errors else []
            note("events", [errors[-1]["type"] if errors else "log", [frame["function"] for frame in frames]])


class SpansToFile(SpanProcessor):
    def on_end(self, span):
        note("spans", [span.attributes["messaging.message.id"], span.attributes.get("error.type", "").split(".")[-1]])


sentry_sdk.init = functools.partial(sentry_sdk.init, transport=ToFile(), auto_enabling_integrations=False)
section = Path(os.environ["PAGE"]).read_text().partition("### Reporting errors to Sentry")[2]
exec(section.partition("```python")[2].partition("```")[0])

provider = TracerProvider()
provider.add_span_processor(SpansToFile())
otel.instrument(app, tracer_provider=provider)


@app.middleware
@contextlib.contextmanager
def track(job):
    note("entries", job.id)
    yield


def handler(how: str):
    while how == "overrun":
        time.sleep(0.001)
    if how == "die":
        os._exit(7)
    if how == "log":
        logging.getLogger("shop").error("Out of stock")
    if how == "retry once" and current().retries == 0:
        raise Retry
    if error := {"error": ValueError, "retry": Retry, "reject": Reject}.get(how):
        raise error
    return object() if how == "unstorable" else None


async def async_handler(how: str):
    await asyncio.sleep(60 if how == "overrun" else 0)
    return handler(how)


app.task(name="loop", backoff=Backoff.none())(async_handler)
app.task(name="thread", backoff=Backoff.none())(handler)
app.task(name="process", backoff=Backoff.none(), executor="process")(handler)
app.task(name="async process", backoff=Backoff.none(), executor="process")(async_handler)
