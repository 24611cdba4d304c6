import re
import sys

from bullwork.testing import Sandbox
from examples import webhooks as example
from tests.support.processes import ROOT, Process


def test_the_script_delivers_every_event_in_order_and_serves_the_small_customer_early(tmp_path):
    with Process(sys.executable, ROOT / "examples/webhooks.py", cwd=tmp_path, env={"no_proxy": "*"}) as script:
        assert script.wait(120) == 0
    assert "The largest key is big, with 120 jobs waiting." in script.output
    assert int(re.search(r"got request (\d+) of 123", script.output)[1]) < 100
    lines = script.output.splitlines()
    assert {f"/big/{url} 0 1 2 3 4 5 6 7 8 9 10 11" for url in range(10)} | {"/small/0 0 1 2"} <= set(lines)


def test_a_refused_event_is_not_retried_and_a_ping_passes_a_blocked_url(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    received = []
    with example.receiver(received) as address, Sandbox(example.app) as sandbox:
        hook = example.Hook("acme", address)
        refused, _ = example.deliver.delay_many([(hook, {"type": "invalid"}), (hook, {"number": 5})])
        example.ping.delay(hook)
        sandbox.drain(raise_errors=False)
        assert (refused.info().error.type, refused.info().retries) == ("Refused", 0)
    assert [event for _, event in received] == [{"type": "ping"}, {"number": 5}]
