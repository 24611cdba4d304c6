"""Ordered jobs on four processes, with every kind of ending."""

import contextlib
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from bullwork.brokers.contracts import Feature
from bullwork.support.bridge import run_blocking
from tests.support.processes import Process
from tests.support.waiting import until

ACCOUNTS, EACH = 12, 15


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "rabbitmq"], indirect=True)
def test_no_overlap_no_inversion_and_no_key_left_blocked(make_app, setup, tmp_path):
    app = make_app(**setup)
    is_fair = Feature.FAIR_KEYS in app.backend.features

    def send(account, number, fault="", **options):
        return app.send("post", {"account": account, "number": number, "fault": fault}, order_key=account, **options)

    for account in range(ACCOUNTS):
        send(account, -2, countdown=3600)
        send(account, -1)
    assert app.queue().purge() == 2 * ACCOUNTS
    gates = [send(account, -1, countdown=3600) for account in range(ACCOUNTS)]
    for number in range(EACH):
        for account in range(ACCOUNTS):
            fault = {(0, 4): "kill", (1, 9): "kill"}.get((account, number), {2: "retry", 6: "dead"}.get(number, ""))
            send(
                account, number, fault, fair_key=is_fair * account % 3 or None, expires=0.001 if number == 11 else None
            )

    script = Path(__file__).with_name("ledger_tasks.py")
    env = {f"TEST_{name.upper()}": setup.get(name, "") for name in ("url", "results", "namespace")}
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Process(sys.executable, script, cwd=tmp_path, env=env)) for _ in range(4)]
        until(lambda: len(app.workers()) == 4, 90)
        holders = {each.pid: each.holder for each in app.workers()}
        for gate in gates:
            gate.revoke()

        def is_drained():
            # No lease lapses under load, and this spares the test the wait for those of the dead.
            for worker in workers:
                if not worker.is_running:
                    run_blocking(app.backend.broker.reset_leases(["default"], holders[worker.pid], 0, planned=True))
            counts = app.queue().counts()
            return counts["success"] + counts["failure"] + counts["revoked"] == ACCOUNTS * (EACH + 1)

        until(is_drained, 90, interval=0.05)
        assert sum(worker.is_running for worker in workers) == 2

    by_account = defaultdict(list)
    for event, account, number in map(str.split, (tmp_path / "record").read_text().splitlines()):
        by_account[account].append((int(number), event))
    assert len(by_account) == ACCOUNTS
    for events in by_account.values():
        assert events == sorted(events, key=lambda each: each[0])
        assert list(dict(events).items()) == [(number, "end") for number in range(EACH) if number != 11]
