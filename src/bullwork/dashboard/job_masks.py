"""Masks for stored jobs. A step's value or a signal may be a secret, which the job's error or log then repeats."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from bullwork import DurableError
from bullwork.admin.histories import JobKey, history_parts
from bullwork.dashboard.masking import Mask, Masker
from bullwork.dashboard.site import Site
from bullwork.model import history
from bullwork.model.plain import plain

# Work is counted in bytes read, and each entry counts as some more. The limit comes to about a second.
_MOST_WORK, _COST_OF_AN_ENTRY = 64 * 1024 * 1024, 600


class JobMasks:
    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._secrets = defaultdict[JobKey, set[str]](set)
        #: The jobs whose histories there was no time for. Their masks may miss a secret.
        self.unread: set[JobKey] = set()

    @classmethod
    async def read(cls, site: Site, keys: Sequence[JobKey]) -> JobMasks:
        """Does a bounded amount of work, but always reads the first job's history to its end."""
        masks, work = cls(site.masker), 0
        if not site.admin.has_store:
            return masks
        masks.unread.update(keys)
        async with aclosing(history_parts(site.app, keys)) as parts:
            async for entries, size, finished in parts:
                if entries:
                    await asyncio.to_thread(masks._learn, entries)
                masks.unread.difference_update(finished)
                work += size + _COST_OF_AN_ENTRY * sum(map(len, entries.values()))
                if work >= _MOST_WORK and keys[0] not in masks.unread:
                    break
        return masks

    def of(self, key: JobKey, **contents: Any) -> Mask:
        return self._masker.for_data({name: each for name, each in contents.items() if each}, self._secrets.get(key))

    def _learn(self, histories: dict[JobKey, list[bytes]]) -> None:
        for key, entries in histories.items():
            self._secrets[key] |= self._masker.secrets_in(list(self._named_values(entries)))

    def _named_values(self, entries: list[bytes]) -> Iterator[dict[str, Any]]:
        """Yields each value that may be a secret or contain one, under the name of its step or signal."""
        for stored in entries:
            with suppress(DurableError):
                entry = history.decode(stored)
                kind, name, _ = entry.identity
                may_be_secret = entry.value.startswith((b"{", b"[")) or self._masker.is_secret(name)
                if may_be_secret and kind in (history.Kind.STEP, history.Kind.SIGNAL):
                    yield {name: plain(entry.value)}
