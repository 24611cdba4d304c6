"""Workflows: jobs that wait for other jobs.

`parts` is what users build. `plan` compiles it to a graph of steps and joins, which `store` keeps in the
ledger. A step becomes a job only once its input is ready (`progress`, `release`), so a skipped one has no job,
its state is worked out when asked for (`status`), and a replay has nothing to undo.

Every action can be repeated, and something stored asks for it until it is complete: the follow-up list for
a finished job, an index for a start or a revoke. `recovery` repeats what a dead process left behind.
"""

from bullwork.workflow.handle import Workflow
from bullwork.workflow.parts import Flow, Part, Signature, chain, chord, group
from bullwork.workflow.snapshots import Graph, StepInfo, WorkflowInfo

__all__ = ["Flow", "Graph", "Part", "Signature", "StepInfo", "Workflow", "WorkflowInfo", "chain", "chord", "group"]
