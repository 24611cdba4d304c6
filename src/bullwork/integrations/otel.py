"""OpenTelemetry traces, by its conventions for messaging. The trace travels in the job's headers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from bullwork.model.context import Current
from bullwork.model.journal import Suspended
from bullwork.model.message import Message
from bullwork.model.retry import Reject, Retry

try:
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    error.add_note("Install bullwork with its 'otel' extra.")
    raise

if TYPE_CHECKING:
    from bullwork.app import App
    from bullwork.worker.worker import Worker

__all__ = ["instrument", "uninstrument"]


def instrument(app: App, *, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Traces the app's enqueues, handlers and steps. Call it where producers and workers both import it."""
    uninstrument(app)
    tracing = _Tracing(trace.get_tracer("bullwork", version("bullwork"), tracer_provider))
    app.enqueue_wrappers.insert(0, tracing.sending)
    # Outermost, so that other middleware runs inside the span.
    app.middlewares.insert(0, tracing.processing)
    app.step_settings.wrappers.insert(0, tracing.stepping)
    app.worker_setups.append(tracing.watch)


def uninstrument(app: App) -> None:
    """Stops tracing the app."""
    lists: list[list[Any]] = [app.enqueue_wrappers, app.middlewares, app.step_settings.wrappers, app.worker_setups]
    for added in lists:
        added[:] = [each for each in added if not _is_ours(each)]


def _is_ours(wrapper: object) -> bool:
    return isinstance(getattr(wrapper, "__self__", None), _Tracing)


class _Tracing:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    @contextmanager
    def sending(self, messages: Sequence[Message]) -> Iterator[None]:
        """A job that already carries a trace, as a workflow's later step does, stays in that trace."""
        fields, ambient = sorted(propagate.get_global_textmap().fields), context.get_current()
        by_trace: defaultdict[tuple[tuple[str, str], ...], list[Message]] = defaultdict(list)
        for message in messages:
            headers = message.options.headers or {}
            by_trace[tuple((field, headers[field]) for field in fields if field in headers)].append(message)
        with ExitStack() as spans:
            for carried, batch in by_trace.items():
                parent = propagate.extract(dict(carried), ambient) if carried else ambient
                spans.enter_context(self._span("send", trace.SpanKind.PRODUCER, batch, parent))
                carrier: dict[str, str] = {}
                propagate.inject(carrier)
                for message in batch if carrier else ():
                    message.options = replace(message.options, headers=(message.options.headers or {}) | carrier)
            yield

    def watch(self, worker: Worker) -> None:
        from bullwork.worker.observers.lost_attempts import LostAttempts

        worker.extensions.append(lambda controls: LostAttempts(self._record_loss))

    def _record_loss(self, job: Current, error: BaseException) -> None:
        """Records an attempt whose process died, and whose own span was therefore never sent."""
        with self.processing(job) as span:
            _record(span, error)

    @contextmanager
    def processing(self, job: Current) -> Iterator[trace.Span]:
        # Start from an empty context and not the worker's, so that a job that carries no trace starts a new one.
        parent = propagate.extract(job.headers, context.Context())
        sender = trace.get_current_span(parent).get_span_context()
        links = [trace.Link(sender)] if sender.is_valid else []
        with self._span("process", trace.SpanKind.CONSUMER, [job.message], parent, links) as span:
            span.set_attributes({"bullwork.job.retries": job.retries, "bullwork.job.redeliveries": job.redeliveries})
            yield span

    def stepping(self, job: Current, name: str, step_id: str) -> AbstractContextManager[trace.Span]:
        """Around an attempt that really runs. A step that returns its stored result has no span."""
        attributes = {"bullwork.step.name": name, "bullwork.step.id": step_id, "bullwork.task.name": job.task}
        span = self._tracer.start_span(f"step {name}", attributes=attributes | {"messaging.message.id": job.id})
        return _current(span, context.get_current())

    def _span(
        self,
        operation: str,
        kind: trace.SpanKind,
        messages: Sequence[Message],
        parent: context.Context,
        links: Sequence[trace.Link] = (),
    ) -> AbstractContextManager[trace.Span]:
        first = messages[0]
        attributes: dict[str, str | int] = {
            "messaging.system": "bullwork",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": first.queue,
        }
        if len(messages) == 1:
            attributes |= {"messaging.message.id": first.id, "messaging.message.body.size": len(first.data)}
        else:
            attributes["messaging.batch.message_count"] = len(messages)
        if all(message.task == first.task for message in messages):
            attributes["bullwork.task.name"] = first.task
        return _current(self._tracer.start_span(f"{operation} {first.queue}", parent, kind, attributes, links), parent)


@contextmanager
def _current(span: trace.Span, parent: context.Context) -> Iterator[trace.Span]:
    token = context.attach(trace.set_span_in_context(span, parent))
    try:
        yield span
    except BaseException as error:
        _record(span, error)
        raise
    finally:
        context.detach(token)
        span.end()


def _record(span: trace.Span, error: BaseException) -> None:
    if isinstance(error, Suspended):
        return
    if isinstance(error, Retry | Reject):
        # A retry or a rejection is a decision. The span has an error only if one led to that decision.
        span.add_event(type(error).__name__.lower())
        if (cause := error.__cause__ or error.__context__) is None:
            return
        error = cause
    kind = type(error)
    span.set_attribute("error.type", f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
    span.set_status(trace.StatusCode.ERROR, str(error))
    span.record_exception(error)
