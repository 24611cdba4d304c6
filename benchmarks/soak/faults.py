"""The seed decides each fault, its victim, its moment and its length. Which jobs it hits is up to the machine."""

import random
import time
from collections import Counter
from typing import NamedTuple

from benchmarks.soak.fleet import LEASE, Seat, Site
from tests.support.proxy import FaultProxy

_KILLS = ["worker killed", "worker and supervisor killed"]
_NETWORK = ["connections cut", "connections refused", "traffic swallowed", "reply lost"]
_OUTAGES = ["server killed and restarted", "server frozen", "server restarted"]


class Fault(NamedTuple):
    at: float
    kind: str
    seconds: float
    #: Which of the servers.
    server: int


def plan_for_seat(random: random.Random, site: Site, count: int, duration: float, *, spared: bool) -> list[Fault]:
    """A `spared` worker is never killed, so that what it leaks adds up over the whole run."""
    kinds = ["frozen", *(_NETWORK if site.servers else ["file locked"]), *([] if spared else _KILLS * 2)]
    deck: list[str] = []
    while len(deck) < count:
        deck += random.sample(kinds, len(kinds))
    faults = []
    for index, kind in enumerate(deck[:count]):
        # On SQLite a freeze or a lock can stop every worker, so fewer of them outlast the lease.
        is_long = random.random() < (0.5 if site.servers else 0.25)
        seconds = random.uniform(1.4 * LEASE, 1.8 * LEASE) if is_long else random.uniform(0.05, 0.5)
        faults.append(Fault((index + random.random() / 2) * duration / count, kind, seconds, random.randrange(2)))
    return faults


def plan_for_servers(random: random.Random, site: Site, count: int, duration: float) -> list[Fault]:
    kinds = _OUTAGES if site.broker == "postgres" else _OUTAGES[:1]
    moments = [(index + random.uniform(0.3, 0.6)) * duration / count for index in range(count)]
    return [Fault(at, kinds[index % len(kinds)], 1.5 * LEASE, index) for index, at in enumerate(moments)]


def hurt_seat(site: Site, seat: Seat, plan: list[Fault], began: float) -> Counter[str]:
    for fault in plan:
        time.sleep(max(began + fault.at - time.time(), 0))
        seat.wait_until_ready()
        _inflict(site, seat, fault)
    seat.wait_until_ready()
    return Counter(fault.kind for fault in plan)


def hurt_servers(site: Site, plan: list[Fault], began: float) -> list[tuple[float, float]]:
    """Returns when each went down, and when it was serving again."""
    servers, outages = [site.servers[role] for role in sorted(site.servers, reverse=True)], []
    for fault in plan:
        time.sleep(max(began + fault.at - time.time(), 0))
        server = servers[fault.server % len(servers)]
        down_at = time.time()
        match fault.kind:
            case "server frozen":
                server.freeze()
                time.sleep(fault.seconds)
                server.thaw()
            case "server restarted":
                server.restart()
            case _:
                server.kill()
                server.start()
        outages.append((down_at, time.time()))
    return outages


def _inflict(site: Site, seat: Seat, fault: Fault) -> None:
    proxy = seat.proxies[fault.server % len(seat.proxies)] if seat.proxies else None
    match fault.kind:
        case "worker killed":
            seat.kill_worker()
        case "worker and supervisor killed":
            seat.kill_all()
        case "frozen":
            seat.freeze(fault.seconds)
        case "file locked":
            site.lock_file(fault.seconds)
        case "connections cut":
            proxy.cut()
        case "reply lost":
            _lose_a_reply(proxy)
        case _:
            (proxy.refuse if fault.kind == "connections refused" else proxy.swallow)()
            time.sleep(fault.seconds)
            proxy.heal()


def _lose_a_reply(proxy: FaultProxy) -> None:
    # The chosen request may get no reply at all, as when its server is restarting. Then another is chosen.
    for _ in range(20):
        if proxy.drop_next_reply().wait(3):
            return
        proxy.heal()
    raise RuntimeError("A worker has had no reply from its server for a minute.")
