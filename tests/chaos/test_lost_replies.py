"""The server did what was asked, and the answer never came."""

from collections import Counter
from contextlib import suppress

import pytest

from bullwork import BrokerUnavailable
from tests.chaos.rig import LONG_LEASE, NETWORKED, RABBITMQ, on


@pytest.mark.parametrize(
    ("rig", "role"), [*((kind, "url") for kind in NETWORKED), ("rabbitmq", "results")], indirect=["rig"]
)
def test_a_lost_reply_to_an_enqueue_never_makes_two_jobs(rig, role):
    proxy, through = rig.proxied(role)
    rig.worker(3)
    producer = rig.producer(**through)
    cases = {"plain": {}, "delayed": {"countdown": 0.05}}
    if rig.has_store:
        cases |= {"numbered": {"numbered": True}, "deduplicated": {"dedupe_key": "key"}}
    returned = []
    for name, options in cases.items():
        # So that the server knows the scripts and queues, and the lost reply is the one that says "stored".
        producer.send("quick", {"name": f"warm-up-{len(returned)}-{name[:3]}"}, **options | _apart(options))
        lost = proxy.drop_next_reply(rig.as_sent(f'{{"name":"{name}"}}'))
        with suppress(BrokerUnavailable):
            producer.send("quick", {"name": name}, **options)
            returned.append(name)
        assert lost.is_set()
    for name in cases:
        rig.wait_for("recorded", name)
    rig.assert_drained(2 * len(cases))
    assert set(rig.tally("started").values()) == {1}
    assert rig.kind in RABBITMQ or returned == list(cases)


def _apart(options):
    return {"dedupe_key": "another"} if "dedupe_key" in options else {}


@on("postgres", "redis")
def test_a_lost_reply_to_an_enqueue_makes_no_second_job_after_the_first_is_done_and_gone(rig):
    proxy, through = rig.proxied()
    rig.worker(LONG_LEASE, app={"results": False})
    producer = rig.producer(**through, results=False)
    producer.send("quick", {"name": "warm-up"})
    # The second try has to connect first, by when the job has run and been deleted.
    proxy.latency = 0.3
    lost = proxy.drop_next_reply(rig.as_sent('{"name":"job"}'))
    producer.send("quick", {"name": "job"})
    assert lost.is_set()
    rig.send("quick", "last")
    rig.wait_for("recorded", "last")
    assert rig.tally("started") == Counter(["warm-up", "job", "last"])


@pytest.mark.parametrize(
    ("rig", "role"), [("postgres", "url"), ("redis", "url"), ("rabbitmq", "results")], indirect=["rig"]
)
def test_a_lost_reply_to_a_settle_records_one_outcome_and_strands_nothing_that_it_claimed(rig, role):
    proxy, through = rig.proxied(role)
    worker = rig.worker(app=through)
    job = rig.send("gated", result_size=40)
    rig.wait_for("started")
    rig.send("quick", "next")
    lost = proxy.drop_next_reply(rig.as_sent(f'"{"x" * 40}"'))
    rig.open_gate()
    rig.wait_for("recorded", "next")
    assert lost.is_set()
    assert job.get(1) == "x" * 40
    rig.assert_drained(2)
    assert rig.tally("started") == rig.tally("recorded") == Counter(["job", "next"])
    assert "refused" not in worker.output
