"""Renews the leases of a worker process that cannot do so itself, and releases those of one that has died.

It connects to the broker only when it is first needed.
"""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress

from bullwork.brokers import open_backend
from bullwork.brokers.contracts import Backend
from bullwork.brokers.registry import kind_of
from bullwork.client import presence
from bullwork.errors import BrokerUnavailable, BullworkError
from bullwork.supervisor.protocol import Loaded

log = logging.getLogger("bullwork.supervisor")


class LeaseKeeper:
    def __init__(self) -> None:
        self._backends: dict[object, Backend] = {}

    async def prepare(self, worker: Loaded) -> dict[str, str]:
        """What the worker needs in its environment for `renew` to work."""
        # Opening a backend costs the memory of its client library.
        if not kind_of(worker.connection[0]).has_connection_leases:
            return {}
        try:
            return dict(await self.backend(worker).broker.stand_by())
        except (BullworkError, OSError) as error:
            log.warning("A handler that holds the GIL for longer than its lease may run twice: %s", error)
            return {}

    async def renew(self, worker: Loaded) -> None:
        try:
            await self._set_leases(worker, worker.lease)
        except BrokerUnavailable as error:
            # In an outage the worker says so itself.
            log.debug("Could not renew the leases of %s: %s", worker.id, error)
        except Exception:
            log.exception("Could not renew the leases of %s.", worker.id)

    async def release(self, worker: Loaded, *, planned: bool) -> None:
        """Gives up a dead worker's jobs, permits and presence. Tries for as long as its leases would last."""
        # The supervisor cancels this when it exits. The warning below must be logged in that case too.
        with suppress(TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(max(worker.lease, 5)):
                while True:
                    try:
                        await self._set_leases(worker, 0, planned)
                        return await presence.check_out(self.backend(worker), worker.holder)
                    except BrokerUnavailable as error:
                        log.debug("Could not release the jobs of %s: %s", worker.id, error)
                        await asyncio.sleep(0.5)
                    except Exception:
                        log.exception("Could not release the jobs of %s.", worker.id)
                        return
        log.warning("Could not release the jobs of %s. They will run again when their leases have run out.", worker.id)

    async def close(self) -> None:
        with suppress(TimeoutError, BullworkError):
            async with asyncio.timeout(1):
                for backend in self._backends.values():
                    await backend.broker.close()

    async def _set_leases(self, worker: Loaded, lease: float, planned: bool = False) -> None:
        backend = self.backend(worker)
        await backend.broker.reset_leases(worker.queues, worker.holder, lease, planned=planned)
        # A dead worker's permits stay with its jobs, whose next deliveries take them over.
        if lease and backend.permits is not None:
            await backend.permits.renew_all(worker.holder, lease)

    def backend(self, worker: Loaded) -> Backend:
        if worker.connection not in self._backends:
            url, namespace, _ = worker.connection
            self._backends[worker.connection] = open_backend(url, namespace, worker.results)
        return self._backends[worker.connection]
