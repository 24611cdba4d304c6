"""What `status` and `show` say of jobs that do not move on."""

import re

from bullwork.brokers.contracts import Subscriber
from bullwork.support.bridge import on_io_loop, run_blocking


def test_a_job_whose_worker_is_gone_and_one_in_a_paused_queue(cli, shop):
    async def claim_and_vanish():
        consumer = shop.app.backend.broker.consumer(Subscriber(("default",), "gone", 3600))
        await consumer.open()
        await consumer.exchange([], 1)
        await consumer.close()

    lost, paused = shop.add.delay(1), shop.mail.delay("ann")
    run_blocking(on_io_loop(claim_and_vanish()))
    lost.revoke()
    shop.app.queue("emails").pause()

    status = cli("status", "shop:app").out
    assert re.search(rf"{lost.id} +shop.add +default +\w+ +lost\n  a stop was asked for", status)
    assert status.endswith("Alert: default has 1 job left in mid-run and no known worker\n")
    plain = cli("status", "shop:app", "--json").json
    assert [job["id"] for job in plain["longest_running"]] == [lost.id]
    assert [(each["kind"], each["queue"]) for each in plain["alerts"]] == [
        ("no_worker", "default"),
        ("paused", "emails"),
    ]

    assert "Waiting for   another worker to take it over" in cli("show", "shop:app", lost.id).out
    assert "its queue to be resumed: it is paused; and for a worker: none" in cli("show", "shop:app", paused.id).out
    reasons = cli("show", "shop:app", paused.id, "--json").json["why_waiting"]
    assert [each["kind"] for each in reasons] == ["paused", "no_worker"]
