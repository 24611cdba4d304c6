"""The soak's audit of durable jobs can fail."""

from benchmarks.soak.durable import CHILD_RAN, PLACES, RECEIVED, RESUMED, STEP_BEGAN, STEP_RETURNED, audit


def sound(number):
    """The lines of a job that ran once, as run `number`, from time 0 to time 2."""
    first = number * PLACES
    lines = [
        (RESUMED, first, number, 0),
        (RECEIVED, first, 1, 1),
        (RECEIVED, first + 1, 2, 1),
        (CHILD_RAN, first, 7, 1),
    ]
    return lines + [(kind, first + step, number, 2) for step in range(4) for kind in (STEP_BEGAN, STEP_RETURNED)]


def test_the_audit_finds_each_kind_of_breach():
    lines = [line for number in range(7) for line in sound(number)]
    lines += [
        # A run from before the step finished, as a frozen worker has, may call it again.
        *[(RESUMED, 0, 100, 1), (STEP_BEGAN, 0, 100, 3)],
        *[(RESUMED, PLACES, 101, 3), (STEP_BEGAN, PLACES, 101, 3)],
        (STEP_RETURNED, 2 * PLACES, 102, 3),
        (RECEIVED, 3 * PLACES + 2, 2, 3),
        (CHILD_RAN, 4 * PLACES, 8, 3),
    ]
    jobs = [*((number, "success", [number] * 4) for number in range(5)), (5, "scheduled", None), (6, None, None)]
    assert audit(lines, jobs).breaches == {
        "with a finished step run again": {1},
        "with a step whose value changed": {2},
        "with a signal lost or received twice": {3},
        "with a child that was started twice": {4},
        "stranded": {5},
        "lost": {6},
    }
