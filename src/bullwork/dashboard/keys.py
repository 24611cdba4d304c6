"""The API's call for a queue's fair keys and order keys."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from bullwork import JobInfo
from bullwork.admin.keys import key_rules
from bullwork.client.queue import top_keys
from bullwork.dashboard import views
from bullwork.dashboard.masking import MASK, Masker
from bullwork.dashboard.site import Site
from bullwork.model.keys import KeyRule

_MOST_LISTED = 20
_LONGEST = 200


async def backlogs(site: Site, *, queue: str | None = None) -> dict[str, Any]:
    """The top keys of `queue`, or else of the first queue that has had keys. It reads all of its waiting jobs."""
    queue = queue and site.app.queue(queue).name
    rules = await key_rules(site.app, sorted({*await site.queue_names(), *([queue] if queue else [])}))
    queue = queue or next(iter(rules), None)
    largest, oldest = await top_keys(site.app, queue, _MOST_LISTED) if queue else ([], [])
    secret, mask = _secret_kinds(rules.get(queue or "", ()), site.masker), site.masker.for_data()

    def shown(kind: str, key: str) -> str:
        return MASK if kind in secret else mask.text(key, _LONGEST)

    return {
        "now": time.time(),
        "queue": queue,
        "queues": list(rules),
        "largest": [views.snapshot(each) | {"key": shown(each.kind, each.key)} for each in largest],
        "oldest": [views.snapshot(each) | {"key": shown(each.kind, each.key)} for each in oldest],
    }


async def masked(site: Site, job: JobInfo) -> dict[str, str]:
    """A mask for each of the job's keys that comes from a secret. A long key is stored shortened, so the job's own mask
    would not recognise it."""
    own = {kind for kind, key in (("fair", job.fair_key), ("order", job.order_key)) if key is not None}
    rules = (await key_rules(site.app, [job.queue])).get(job.queue, []) if own else []
    secret = _secret_kinds([rule for rule in rules if rule.task == job.task], site.masker)
    return {f"{kind}_key": MASK for kind in own & secret}


def _secret_kinds(rules: Iterable[KeyRule], masker: Masker) -> set[str]:
    """The kinds of key that some task takes from an argument with a secret's name."""
    paths = [(kind, path) for rule in rules for kind, path in (("fair", rule.fair), ("order", rule.order))]
    return {kind for kind, path in paths if any(map(masker.is_secret, path.split(".")))}
