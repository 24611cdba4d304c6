"""Priorities in a list that is long on both sides of the new job."""


def test_bulk_and_single_priority_adds_land_between_long_runs(make_app, redis_server, namespace):
    app = make_app(url=redis_server.url)
    plain = app.send_many("t", [{}] * 12_000)
    urgent = app.send_many("t", [{}] * 9_000, priority=1)
    urgent.append(app.send("t", priority=1))
    second = app.send_many("t", [{}] * 5_000, priority=2)
    second += app.send_many("t", [{}] * 2, priority=2)
    stored = redis_server.command("LRANGE", f"{namespace}:default:wait", 0, -1)
    assert stored[::-1] == [job.id for job in urgent + second + plain]
