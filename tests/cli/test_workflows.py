"""`bullwork workflows`, and `show` for a workflow."""

from bullwork import group


def test_listing_retrying_and_the_result(cli, shop, drain):
    outages = ["down", "down"]

    @shop.app.task(name="publish")
    async def publish(number: int) -> int:
        if outages:
            raise ConnectionError(outages.pop())
        return number

    group(publish.s(1), publish.s(2)).using(id="report").delay()
    group(publish.using(queue="idle").s(3)).using(id="waiting").delay()
    assert "No workflows match" in cli("workflows", "shop:app", "-s", "failure").out
    drain()
    failed = cli("workflows", "shop:app", "--state", "failure").out
    assert "publish ended with ConnectionError: down" in failed and "waiting" not in failed
    assert [each["id"] for each in cli("workflows", "--match", "WAIT", "shop:app", "--json").json] == ["waiting"]
    assert "These are the newest 1" in cli("workflows", "shop:app", "-n", 1).err
    assert cli("show", "shop:app", "report").out.count("ConnectionError: down") == 3
    assert cli("workflows", "retry", "shop:app", "report").out == "Retried 2 steps.\n"
    drain()
    assert "Result        [1,2]" in cli("show", "shop:app", "report").out
    assert cli("show", "shop:app", "report", "--json").json["value"] == [1, 2]
    again = cli("workflows", "retry", "shop:app", "report")
    assert again.code == 1 and "no step to retry. Its state is success" in again.err


def test_a_schedule_shows_its_own_zone_and_its_whole_interval(cli, shop):
    @shop.app.task(name="tick")
    def tick() -> None: ...

    shop.app.save_schedule("tokyo", tick.s(), cron="30 2 * * *", tz="Asia/Tokyo")
    shop.app.save_schedule("odd", tick.s(), every=86_400 + 300)
    table = cli("schedules", "shop:app").out
    assert "02:30 JST)" in table and "every 1d 5m" in table
