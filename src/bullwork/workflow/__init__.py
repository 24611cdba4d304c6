"""Workflows: jobs that wait for other jobs. The modules, in the order of a workflow's life:

1. Building. `parts` has the calls, chains and groups that users write. `plan` checks them (`arguments`,
   `result_types`) and compiles them to a graph of steps and joins (`nodes`).
2. Starting. `starting` writes the graph to the ledger, in the layout that `store` describes, and enqueues the first
   steps, in one operation where it can. Any other step becomes a job only once its input is ready, so a skipped one has
   no job to clean up. `in_transaction` starts in a user's transaction, and `names` has the ids that users give.
3. Moving on. `service` is the worker's part, and `after_success` says what follows a step's success. Where it can, that
   commits with the step's ending as *effects*, for which the worker reads the graph ahead (`pages`). Otherwise the
   follow-up is *deferred*: the job joins its queue's follow-up list, `progress` records how it ended, and `release`
   enqueues the next steps with their input (`results`). A failure, or a member that completes a join, is always
   deferred.
4. Ending. `ending` marks the end, sets the expiry, and revokes or deletes. `step_owner` tells a workflow when one of
   its jobs is revoked, purged or deleted.
5. Failing. `handlers` is the stored form of `on_error`, for steps and for plain jobs, and `on_error` enqueues them.
   `allowed` turns a failure into a member's result, in a group that allows failures.
6. Reading. `handle` is what users hold. `status` works out states when they are asked for, and `snapshots` shows them.
   `drawing` chooses the part of the graph to draw, and `listing` finds the workflows that are open.

Three rules make crashes and races safe:

- A follow-up can be repeated. A step's job has a fixed id, its first result is kept, and a join is a set.
- Work that takes several calls has a timer (`timers`) until it is complete. If that fires, `recovery` does it.
- A revoke marks the ledger and then looks for jobs. A release or a retry enqueues and then looks for that mark, and
  effects do both in one step. So one of the two sides always sees the other.
"""

from typing import TYPE_CHECKING

from bullwork.support import exports

if TYPE_CHECKING:
    from bullwork.workflow.drawing import Graph
    from bullwork.workflow.handle import Workflow
    from bullwork.workflow.listing import WorkflowPage
    from bullwork.workflow.parts import Flow, Part, Signature, chain, chord, group
    from bullwork.workflow.snapshots import StepInfo, WorkflowInfo
else:
    __getattr__ = exports.on_first_use(
        __name__,
        {
            "drawing": ["Graph"],
            "handle": ["Workflow"],
            "listing": ["WorkflowPage"],
            "parts": ["Flow", "Part", "Signature", "chain", "chord", "group"],
            "snapshots": ["StepInfo", "WorkflowInfo"],
        },
    )

__all__ = [
    "Flow", "Graph", "Part", "Signature", "StepInfo", "Workflow", "WorkflowInfo", "WorkflowPage", "chain", "chord",
    "group",
]  # fmt: skip
