"""Settings of the server that put jobs at risk, and that only its operator can change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from bullwork.brokers.redis.client.client import Client
from bullwork.errors import BrokerUnavailable


async def warnings(client: Client, bases: Iterable[str]) -> list[str]:
    """About the servers that hold these keys, each warning once."""
    return list(dict.fromkeys([warning for base in bases for warning in _warnings(await _info(client, base))]))


def _warnings(info: dict[str, str]) -> Iterator[str]:
    if (policy := info.get("maxmemory_policy") or "noeviction") != "noeviction":
        what = "jobs" if policy.startswith("allkeys") else "the leases of running jobs, limits and workflows"
        yield (
            f"Redis's maxmemory-policy is {policy}, so it may silently drop {what} when it is full. "
            "Set it to noeviction."
        )
    if info.get("aof_enabled") == "0":
        yield (
            "Redis has no append-only file, so if it crashes it loses every job and result since its last snapshot. "
            "Run `CONFIG SET appendonly yes`, and put `appendonly yes` in its configuration."
        )


async def _info(client: Client, base: str) -> dict[str, str]:
    """Empty if the server will not say."""
    try:
        info = (await client.call(base, ("INFO",))).decode("utf-8", "replace")
    except BrokerUnavailable:
        return {}
    return dict(line.split(":", 1) for line in info.splitlines() if ":" in line)
