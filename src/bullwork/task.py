"""A task as users hold it. To the ways of calling it as a job, this adds those of building a workflow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bullwork.client.direct_call import call_directly
from bullwork.client.runtime import Runtime
from bullwork.client.task import BoundTask, P, R
from bullwork.model.options import TaskOptions
from bullwork.support import celery_names

if TYPE_CHECKING:
    from bullwork.workflow import Signature


@celery_names.explain_attributes("task")
class Task(BoundTask[P, R]):
    """A function that `@app.task` has registered. You can still call it as a plain function.

    `P` stands for its parameters, and `R` for its return type.
    """

    def __init__(self, app: Runtime, function: Callable[..., Any], options: TaskOptions) -> None:
        super().__init__(app, function, options)
        # A handler that is given by name may be declared later, so it is checked only when it is needed.
        if not isinstance(options.on_error, str | None):
            from bullwork.workflow import handlers

            handlers.checked(app, options.on_error)

    def error_handlers(self, given: str | None) -> str | None:
        from bullwork.workflow import handlers

        return handlers.with_own(given, self)

    def s(self, /, *args: Any, **kwargs: Any) -> Signature[R]:
        """Returns a `Signature`, which describes a call to run later, in a workflow or a schedule.

        In a workflow, the result of the previous step is passed ahead of these arguments.
        """
        from bullwork.workflow import Signature

        return Signature(self, args, kwargs, takes_previous=True)

    def si(self, /, *args: P.args, **kwargs: P.kwargs) -> Signature[R]:
        """Like `s`, but in a workflow the call does not get the result of the previous step."""
        from bullwork.workflow import Signature

        return Signature(self, args, kwargs, takes_previous=False)


class SyncTask(Task[P, R]):
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        value: R = call_directly(self.app, self, args, kwargs)
        return value


class AsyncTask(Task[P, R]):
    # Frameworks look at how this is defined, to decide whether to await the call.
    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        value: R = await call_directly(self.app, self, args, kwargs)
        return value
