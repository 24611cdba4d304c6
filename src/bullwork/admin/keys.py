"""Where the keys of each queue's jobs come from."""

from __future__ import annotations

from collections.abc import Sequence

from bullwork.brokers.contracts import Feature
from bullwork.client.runtime import Runtime
from bullwork.model.keys import KeyRule


async def key_rules(app: Runtime, queues: Sequence[str]) -> dict[str, list[KeyRule]]:
    """The key rules of each queue. A queue that has never had a key is left out."""
    app.backend.require(Feature.ORDER_KEYS, "Listing keys")
    assert app.backend.keys is not None
    found = zip(queues, await app.backend.keys.rules(queues), strict=True)
    return {queue: list(map(KeyRule.parse, rules)) for queue, rules in found if rules}
