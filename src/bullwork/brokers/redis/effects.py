"""Ledger writes and new jobs that commit together, as the input of effects.lua."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from msgspec.structs import replace

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES
from bullwork.brokers.redis.bull import layout
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import text
from bullwork.brokers.redis.ledger import group_key, pack_writes
from bullwork.model.effects import Effects
from bullwork.model.message import Message


class PackedEffects:
    def __init__(self, client: Client, registered: Container[str]) -> None:
        self._client = client
        self._registered = registered
        self.packed: list[object] = []
        self.job_kinds: list[dict[str, Any]] = []
        self._kind_indexes: dict[object, int] = {}

    def add(self, effects: Effects) -> int | None:
        """Returns the index in Lua at which they start, or None if one script cannot carry them out."""
        if not self._fits_one_script(effects):
            return None
        client, packed = self._client, self.packed
        start, join = len(packed) + 1, effects.unless_last
        packed += (group_key(client, join[0]), join[1]) if join else (False, 0)
        pack_writes(client, effects.writes, packed)
        for job in effects.jobs:
            packed += self._kind_of(job), job.id, text(job.data), layout.marker(job.options)
        packed.append(False)
        return start

    def _kind_of(self, job: Message) -> int:
        """Returns its index in `job_kinds`, from 1. A job's follow-up and headers are sent with the job itself, so the
        same step of many workflows is one kind."""
        kind = job.queue, job.task, job.enqueued_at, job.eta, replace(job.options, follow_up=None, headers=None)
        if (index := self._kind_indexes.get(kind)) is None:
            self.job_kinds.append(layout.add_run(job) | {"base": self._client.base(job.queue)})
            index = self._kind_indexes[kind] = len(self.job_kinds)
        return index

    def _fits_one_script(self, effects: Effects) -> bool:
        """Jobs with Bull's own options or numbered ids do not fit, since only a full enqueue handles those."""
        if self._client.address.mode == "cluster" or len(effects.jobs) > MAX_BATCH:
            return False
        if len(effects.jobs) > 1 and sum([len(job.data) for job in effects.jobs]) > MAX_BATCH_BYTES:
            return False
        for job in effects.jobs:
            if job.options.native or job.id.isdecimal() or job.queue not in self._registered:
                return False
        return True
