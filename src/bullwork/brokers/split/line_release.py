"""One consumer's part in letting jobs out of their lines.

It asks the store only after a hint on the store's bus, or at a deadline that it knows of. Hints can be lost, so while
it is claiming or knows of any lines, it also makes one read for all of its queues every few seconds.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, StoreClock, Subscriber
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.line_index import QUEUES_WITH_LINES, Hint, IndexEntry, LineIndex, Removals
from bullwork.brokers.split.lines import keys_of, place_key
from bullwork.brokers.split.outbox import LINES_CHANNEL, Outbox
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import Line
from bullwork.support.bridge import cancel_and_wait
from bullwork.support.stored import readable

POLL_INTERVAL = 2.0
# Many listed lines have nothing to let out, so even a claim of one job looks at this many.
_FEWEST_LINES = 50
# A queue that was not paused is not checked again for this long, because each check makes the transport write to disk.
_TRUST_UNPAUSED = 0.1

_read_hint = msgspec.json.Decoder(Hint).decode


class LineRelease:
    def __init__(self, outbox: Outbox, subscriber: Subscriber, clock: StoreClock) -> None:
        self._outbox = outbox
        self._subscriber = subscriber
        self._clock = clock
        self._indexes = {queue: LineIndex(outbox.ledger, queue) for queue in subscriber.queues}
        self.rules: dict[tuple[str, str], str] = {}
        #: Set when `idle_time` may have become shorter.
        self.changed = asyncio.Event()
        #: The queues that may have lines with credit.
        self._ready: set[str] = set()
        #: For each queue, when the next deadline of a line may pass, on the store's clock.
        self._due_at: dict[str, float] = {}
        self._poll_at = 0.0
        self._unpaused_until: dict[str, float] = {}
        self._listening: asyncio.Task[None] | None = None

    def open(self) -> None:
        self._listening = self._listening or asyncio.create_task(self._listen())

    async def close(self) -> None:
        listening, self._listening = self._listening, None
        if listening is not None:
            await cancel_and_wait(listening)

    def expect(self, hint: Hint) -> None:
        """Records the hint. It does not set `changed`, since a worker that is stopping settles from another thread."""
        if hint.has_credit:
            self._ready.add(hint.queue)
        self._due_at[hint.queue] = min(self._due_at.get(hint.queue, math.inf), hint.due_at or math.inf)

    def idle_time(self) -> float:
        """For how long no line needs a claim."""
        if self._ready or not self._poll_at:
            return 0.0
        if not self._due_at:
            return math.inf
        return max(min(min(self._due_at.values()) - self._clock.estimate(), self._poll_at - time.monotonic()), 0.0)

    async def let_out(self, want: int) -> bool:
        """Sends up to `want` jobs to the front of their queues. True if there may be more to do."""
        try:
            if time.monotonic() >= self._poll_at or self._subscriber.burst:
                await self._poll()
            if not self._due_at:
                return False
            now = await self._clock.now()
            for queue in self._subscriber.queues:
                if want and (queue in self._ready or self._due_at.get(queue, math.inf) <= now):
                    want -= await self._visit(queue, want, now)
        except BaseException:
            self._poll_at = 0.0
            raise
        self.changed.set()
        return bool(self._ready) or min(self._due_at.values(), default=math.inf) <= now

    async def _poll(self) -> None:
        self._poll_at, queues = time.monotonic() + POLL_INTERVAL, self._subscriber.queues
        self._ready, self._due_at = set(), {}
        listed = await self._outbox.ledger.get(QUEUES_WITH_LINES, *queues)
        for queue in [queue for queue, value in zip(queues, listed, strict=True) if value]:
            self._ready.add(queue)
            self._due_at[queue] = 0.0
        self.rules = {key: rule for key, rule in self.rules.items() if key[0] in self._due_at}

    async def _visit(self, queue: str, want: int, now: float) -> int:
        index, limit, found, count = self._indexes[queue], max(want, _FEWEST_LINES), list[IndexEntry](), 0
        # Each is reset before its search, so that a hint which comes meanwhile is kept.
        if queue in self._ready:
            self._ready.discard(queue)
            found, has_more = await index.ready(limit)
            if has_more:
                self._ready.add(queue)
        if self._due_at.get(queue, math.inf) <= now:
            self._due_at[queue] = math.inf
            due, next_at = await index.due(now, limit)
            found += due
            self.expect(Hint(queue, due_at=next_at))
        if found and await self._is_paused(queue):
            # Resuming sends a hint.
            self._ready.discard(queue)
            self._due_at[queue] = math.inf
        elif found:
            count = await self._serve(queue, found, want)
        others = {key: rule for key, rule in self.rules.items() if key[0] != queue}
        self.rules = others | {(queue, group): rule for group, rule in (await index.rules()).items()}
        return count

    async def _serve(self, queue: str, found: Sequence[IndexEntry], want: int) -> int:
        index, named = self._indexes[queue], [listed.line for listed in found]
        lines = list(dict.fromkeys(filter(None, named)))
        timed = {line for listed, line in zip(found, named, strict=True) if line and listed.due_at}

        async def work(change: Change) -> Removals:
            await _let_out(change, lines, want, self._subscriber.lease)
            for line in timed:
                if not change.line(line).due_count:
                    change.line(line).list_again()
            return await index.removals([line for line in timed if change.line(line).has_lapsed])

        change, removals = await self._outbox.change(queue, work)
        await self._outbox.dispatch(change, front=True)
        await index.remove(removals)
        if change.hint:
            self.expect(change.hint)
        done = []
        for listed, line in zip(found, named, strict=True):
            if line is not None and change.line(line).due_count:
                self.expect(Hint(queue, listed.due_at is None, listed.due_at))
            else:
                done.append(listed.deletion())
        if done:
            await self._outbox.ledger.write(done)
        return len(change.unsent)

    async def _is_paused(self, queue: str) -> bool:
        if (asked_at := time.monotonic()) >= self._unpaused_until.get(queue, 0):
            if await self._outbox.transport.is_paused(queue):
                return True
            self._unpaused_until[queue] = asked_at + _TRUST_UNPAUSED
        return False

    async def _listen(self) -> None:
        while True:
            try:
                async with self._outbox.bus.subscribe(LINES_CHANNEL) as inbox:
                    self._poll_at = 0.0  # Hints may have been missed before the subscription.
                    self.changed.set()
                    while True:
                        if (hint := readable(_read_hint, await inbox.get())) and hint.queue in self._indexes:
                            self.expect(hint)
                            self.changed.set()
            except BrokerUnavailable:
                await asyncio.sleep(1)


async def _let_out(change: Change, lines: Sequence[Line], want: int, lease: float) -> None:
    await change.load((), keys_of(lines))
    shares: dict[Line, int] = {}
    for line in sorted(lines, key=lambda line: change.line(line).deadline):
        if share := min(change.line(line).due_count, want):
            shares[line], want = share, want - share
    places = {line: change.line(line).first_places(share, MAX_BATCH // len(shares)) for line, share in shares.items()}
    keys = [place_key(line, place) for line in shares for place in places[line]]
    await change.load((), keys)
    await change.load([value.decode(errors="replace") for key in keys if (value := change.read[key])])
    for line, share in shares.items():
        stored = change.line(line)
        for place in places[line]:
            id = (change.read[place_key(line, place)] or b"").decode(errors="replace")
            if not id:
                stored.pass_over(place)
            elif not (
                (entry := change.entries.get(id)) and entry.is_held and (entry.line, entry.place) == (line, place)
            ):
                stored.vacate(place)  # An older release has moved or deleted the job.
            elif share:
                share -= 1
                change.move_and_resend(id).eta = change.now
                stored.spend_credit()
                stored.set_deadline(lease)
            else:
                break
