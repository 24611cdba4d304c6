"""What a worker knows of one permit."""

from __future__ import annotations

import msgspec

from bullwork.brokers.contracts.permits import Change, Request, Return
from bullwork.limits.rules import Limit
from bullwork.model.message import Line
from bullwork.worker.run import Interruption, Run


class Permit(msgspec.Struct, eq=False, gc=False):
    """One run's permit, from the request until the return."""

    run: Run
    limit: Limit
    key: str
    line: Line
    request: Request
    #: After this time on the monotonic clock, the job may belong to another worker, whose permit a request would take.
    ask_until: float
    #: The run has ended or will not start, so the permit is to be returned.
    is_over: bool = False
    #: Names the permit instead of `request.job`, once the handler has outlived its delivery.
    own_name: str | None = None
    #: The deadline that its hold gives its line, on the monotonic clock, if that is to be checked afterwards.
    held_until: float = 0.0

    def returns(self) -> list[Return]:
        token, is_unused = self.request.token, not self.run.started_at
        returned = Return(self.request.job, token, is_unused)
        return [returned, Return(self.own_name, token, is_unused)] if self.own_name else [returned]

    def renewal(self) -> Change:
        run, job, token = self.run, self.request.job, self.request.token
        if run.outcome is not None or run.flagged_for is Interruption.LOST_LEASE:
            # The job's permit is for its next delivery or its replay, which must count beside this handler.
            self.own_name = f"{job}@{token}"
        returns = [Return(job, token)] if self.own_name else []
        request = Request(self.own_name or job, token, "", is_running=True)
        return Change(self.limit.task.limit_name, self.key, self.limit.rule, returns, [request])
