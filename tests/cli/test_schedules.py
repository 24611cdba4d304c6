"""`bullwork schedules` and its commands."""


def test_listing_pausing_running_and_deleting(cli, shop, drain):
    @shop.app.task(name="digest")
    def digest(customer: str) -> None:
        raise ValueError(f"no address for {customer}")

    for name in ("acme:a", "acme:b", "zeta"):
        shop.app.save_schedule(name, digest.s(name), cron="0 0 29 2 *")
    assert cli("schedules", "pause", "shop:app", "acme:a").out == "Paused acme:a.\n"
    started = cli("schedules", "run", "shop:app", "acme:a", "--json").json
    drain()
    assert shop.app.job(started["id"], started["queue"]).info().state == "failure"
    table = cli("schedules", "shop:app", "--prefix", "acme:", "-n", 1)
    assert all(text in table.out for text in ("failure", "paused", "ValueError: no address for acme:a"))
    assert "acme:b" not in table.out and "These are the first 1" in table.err
    assert cli("schedules", "resume", "shop:app", "acme:a", "--json").json == {"schedule": "acme:a", "paused": False}
    assert cli("schedules", "delete", "shop:app", "zeta").code == 1
    assert cli("schedules", "delete", "shop:app", "zeta", "--yes").code == 0
    listed = cli("schedules", "shop:app", "--json").json
    assert [(each["name"], each["paused"]) for each in listed] == [("acme:a", False), ("acme:b", False)]
    for command in (["pause"], ["run"], ["delete", "-y"]):
        missing = cli("schedules", *command, "shop:app", "zeta")
        assert missing.code == 1 and "no schedule 'zeta'" in missing.err
