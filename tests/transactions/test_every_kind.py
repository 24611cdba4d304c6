"""A job exists exactly if the rows of its transaction do, through every kind of connection."""

import pytest

from bullwork import InvalidOption
from tests.transactions import users

pytestmark = pytest.mark.parametrize("kind", users.KINDS)

AWKWARD = "100% '?1' :name $1 \\ \0 é 😀"
# SQLite keeps this in a row of its own, which it links by the cursor's `lastrowid`.
LARGE = "x" * 5000


async def test_commit_rollback_and_savepoints(shop, user, start_worker):
    # As a transaction's first statement, on a database that has no queue yet, and then on one that has.
    for _ in range(2):
        async with user.rolled_back():
            await user.delay(shop.confirm, 1)
            await user.add_order(1)
        assert (shop.orders(), shop.jobs()) == ([], [])

    async with user.transaction():
        await user.add_order(2)
        job = await user.delay(shop.confirm, 2, AWKWARD, dedupe_key=AWKWARD[:10] + "é")
        assert await user.delay(shop.confirm, 20, dedupe_key=AWKWARD[:10] + "é") == job
        async with user.rolled_back(user.savepoint()):
            await user.delay(shop.confirm, 3)
            await user.add_order(3)
        async with user.savepoint():
            await user.call(shop.confirm.using(connection=user.connection), "delay_many", [(4,), (5,)])
        await user.call(shop.app, "send", shop.confirm.name, {"order": 6}, connection=user.connection)
        numbered = await user.delay(shop.confirm, 7, LARGE, numbered=True)
        assert (shop.orders(), shop.jobs()) == ([], [])
    assert (shop.orders(), shop.jobs()) == ([2], [2, 4, 5, 6, 7])
    assert (job.info().data["note"], numbered.id, numbered.info().data["note"]) == (AWKWARD, "1", LARGE)

    await start_worker(shop.app)
    assert await job.aget(60) == 2


async def test_the_wrong_form_of_the_call_is_refused_and_the_transaction_goes_on(shop, user):
    task = shop.confirm.using(connection=user.connection)
    async with user.transaction():
        await user.add_order(1)
        with pytest.raises(InvalidOption, match=r"such as adelay" if user.is_async else r"such as delay"):
            task.delay(1) if user.is_async else await task.adelay(1)
        await user.delay(shop.confirm, 2)
    assert (shop.orders(), shop.jobs()) == ([1], [2])
