"""A task as users hold it. To the ways of calling it as a job, this adds those of building a workflow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from bullwork.client.direct_call import call_directly
from bullwork.client.task import BoundTask, P, R

if TYPE_CHECKING:
    from bullwork.workflow import Signature


class Task(BoundTask[P, R]):
    """A function with parameters P whose jobs give an R."""

    def s(self, /, *args: Any, **kwargs: Any) -> Signature[R]:
        """A call to run later. In a workflow it takes the previous result as its first argument."""
        from bullwork.workflow import Signature

        return Signature(self, args, kwargs, takes_previous=True)

    def si(self, /, *args: P.args, **kwargs: P.kwargs) -> Signature[R]:
        """A call to run later, which ignores the previous result."""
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
