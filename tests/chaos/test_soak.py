"""The one-minute version of the soak, and proof that its audit can fail."""

import sys

import pytest

from benchmarks.soak.audit import audit
from benchmarks.soak.ledger import RECORDED, RETRYING, STARTED
from tests.chaos.rig import WITH_STORE
from tests.support.processes import ROOT, Process


@pytest.mark.timeout(400)
@pytest.mark.parametrize("broker", WITH_STORE)
def test_the_quick_soak_finds_no_breach(broker):
    with Process(sys.executable, "-m", "benchmarks.soak", "--quick", broker, cwd=ROOT) as soak:
        assert soak.wait(380) == 0
    assert "two outcomes" in soak.output


def test_the_audit_finds_each_kind_of_breach():
    killed_run = 77 << 28
    lines = [
        *[(RETRYING, 1, 9, 0), (STARTED, 1, 10, 1), (RECORDED, 1, 10, 2)],
        *[(STARTED, 2, killed_run, 1), (STARTED, 2, 21, 5), (RECORDED, 2, 21, 6)],
        *[(STARTED, 3, 30, 1), (STARTED, 3, 31, 2), (RECORDED, 3, 30, 3), (RECORDED, 3, 31, 3)],
        *[(STARTED, 4, 40, 1), (STARTED, 4, 41, 2), (RECORDED, 4, 40, 3)],
    ]
    stored = [
        *[(1, "success", 10), (2, "success", 21), (3, "success", 31), (4, "success", 41)],
        *[(5, None, None), (6, "failure", None), (7, "success", 70), (8, "started", None)],
    ]
    found = audit(lines, stored, {77: 2}, [(4, 4.5)])
    assert (found.lost, found.stranded, found.two_outcomes) == ({5, 6, 7}, {8}, {3, 4})
    assert (found.reruns, found.after_kills, found.after_restarts) == (3, [2.5], [1.5])
