"""Workflows under faults: the right result, and each follow-up released once."""

import signal

from bullwork import chain, chord
from tests.chaos.rig import STEADY_LEASE, WITH_STORE, on


def declare(app):
    """The producer's side of the tasks in tasks.py."""

    def gated(name: str) -> int: ...
    def after(previous: int, name: str) -> int: ...
    def add(value: int, amount: int, name: str) -> int: ...
    def collect(values: list[int], name: str) -> list[int]: ...

    return {each.__name__: app.task(each.__name__)(each) for each in (gated, after, add, collect)}


@on(*WITH_STORE)
def test_workers_killed_throughout_a_workflow_give_the_right_result_and_release_the_callback_once(rig):
    tasks, width = declare(rig.app), 12
    add = tasks["add"]
    legs = [
        chain(add.s(leg, 1, f"first{leg}"), add.s(amount=10, name=f"second{leg}"), add.s(amount=100, name=f"last{leg}"))
        for leg in range(width)
    ]
    workflow = chord(legs, tasks["collect"].s(name="callback")).delay()
    # Each worker kills itself just after its store has taken an outcome, before it can release what follows.
    rig.supervised("-c", "3", "--max-redeliveries", "50", dies_after=10, ready=False)
    assert workflow.get(120) == [leg + 111 for leg in range(width)]
    assert len({note.pid for note in rig.notes("started")}) >= 4
    assert len(rig.tally("job")) == 1
    rig.assert_drained(3 * width + 1)


@on(*WITH_STORE)
def test_sigstop_past_the_lease_then_sigcont_fires_the_follow_up_once_with_the_new_owners_result(rig):
    tasks = declare(rig.app)
    frozen = rig.worker()
    workflow = chain(tasks["gated"].s("job"), tasks["after"].s(name="follow-up")).delay()
    rig.wait_for("started")
    rig.freeze(frozen.pid)
    heir = rig.worker(STEADY_LEASE)
    rig.wait_for("started", count=2)
    # The old owner finishes first this time, while the job is running elsewhere.
    rig.open_gate(frozen.pid)
    frozen.signal(signal.SIGCONT)
    frozen.wait_for_output("its outcome was refused")
    assert not rig.notes("started", "follow-up")
    frozen.close()
    rig.open_gate()
    assert workflow.get(45) == heir.pid
    rig.assert_drained(2)
    assert len(rig.notes("started", "follow-up")) == 1
