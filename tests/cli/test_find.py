"""`bullwork find`."""

from bullwork.cli import find


def test_find(shop, cli, monkeypatch):
    monkeypatch.setattr(find, "_SCANNED_BETWEEN_REPORTS", 3)
    shop.app.send_many("billing.charge", [{"order_id": number} for number in range(1035, 1045)], queue="billing")
    mail = shop.app.send("mail", {"order": {"id": 1041}}, countdown=600)

    def found(*args):
        return [(job["task"], job["state"]) for job in cli("find", "shop:app", *args, "--json").json]

    both = [("mail", "scheduled"), ("billing.charge", "pending")]
    assert found("order", "1041") == found("-d", "1041", "--since", "1d") == both
    assert found("--data", "order_id = 1041") == found("1041", "-t", "CHARGE") == both[1:]
    assert found("1041", "-s", "retry,scheduled") == found("-q", "default") == both[:1]
    assert found("--retried") == found("-w", "absent") == found("-e", "1041") == []
    assert mail.id in cli("find", "shop:app", "1041").out
    assert "No jobs match" in cli("find", "shop:app", "104").out
    assert "These are the first 2" in cli("find", "shop:app", "order", "-n", "2").err
    assert "Did you mean 'billing'" in cli("find", "shop:app", "-q", "biling").err
