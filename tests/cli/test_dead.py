"""Dead letters in groups, and running a job again."""

from bullwork.cli import dead


def test_groups_are_shown_narrowed_and_replayed(cli, shop, drain):
    shop.mail.delay_many([("u1",), ("u2",), ("\x1b[2J",)])
    drain()
    [group] = cli("dead", "groups", "shop:app", "--json").json
    shown = cli("dead", "groups", "shop:app").out
    assert f"{group['id']}  3 jobs of shop.mail in emails" in shown
    assert "ValueError at shop.py:" in shown
    assert "2  no mailbox {u1, u2}" in shown
    assert "\x1b" not in shown
    assert len(cli("dead", "list", "shop:app", "--error", "MAILBOX u", "--json").json) == 2
    assert cli("dead", "delete", "shop:app", "--error", "", "--yes").code == 2
    assert cli("dead", "delete", "shop:app", "--group", "nothing", "--yes").code == 2
    assert cli("dead", "replay", "shop:app", "-g", group["id"], "-e", "u2", "--json").json == {"replayed": 1}


def test_delete_takes_only_what_it_asked_about(cli, shop, drain, monkeypatch):
    again, _ = shop.mail.delay_many([("ann",), ("bob",)])
    drain()

    def meanwhile(question, yes):
        assert question == "Delete 2 dead letters for good?"
        shop.app.replay_dead_letters(again.id)
        shop.mail.delay("eve")
        drain()

    monkeypatch.setattr(dead, "confirm", meanwhile)
    result = cli("dead", "delete", "shop:app", "--all")
    assert (result.code, result.out, "1 had been replayed" in result.err) == (1, "Deleted 1 dead letter.\n", True)
    assert sorted(job.error.message for job in shop.app.dead_letters()) == ["no mailbox ann", "no mailbox eve"]


def test_run_again(cli, shop, drain):
    job = shop.add.using(headers={"tenant": "a"}).delay(1)
    assert cli("run-again", "shop:app", job.id).code == 1
    drain()
    copy = shop.app.job(cli("run-again", "shop:app", job.id).out).info()
    assert (copy.state, copy.data, copy.headers) == ("pending", job.info().data, {"tenant": "a"})
