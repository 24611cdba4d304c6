"""Workflows: jobs that wait for other jobs.

`parts` is what users build. `plan` compiles it to a graph of steps and joins (`nodes`), which `store` keeps in the
ledger. A step becomes a job only once its input is ready, so a skipped one has no job, its state is worked out when
asked for (`status`), and a replay has nothing to undo.

`sequel` says what follows a step's success. Where it can, that commits with the step's own ending (`effects`).
Otherwise it is owed, and done afterwards (`progress`, `release`). All that is owed can be repeated, and has a timer
(`timers`) until it is complete. `recovery` acts on the timers that a dead process left behind.
"""

from bullwork.workflow.handle import Workflow
from bullwork.workflow.parts import Flow, Part, Signature, chain, chord, group
from bullwork.workflow.snapshots import Graph, StepInfo, WorkflowInfo

__all__ = ["Flow", "Graph", "Part", "Signature", "StepInfo", "Workflow", "WorkflowInfo", "chain", "chord", "group"]
