"""Random operations against each set-up, beside a model that is a dict."""

import itertools
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from unittest.mock import AsyncMock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from bullwork import App
from bullwork.brokers.contracts import Feature, Report, Subscriber, Wake
from bullwork.model.message import WAITING_STATES, ErrorInfo, Line, Message, Options, Reason, State
from bullwork.model.transitions import Delay, Finish, Hold, Requeue
from bullwork.support.bridge import on_io_loop, run_blocking
from tests.chaos.rig import sized
from tests.properties.leftovers import emptied, everything_stored
from tests.support.waiting import until

QUEUE = "q"
HOUR = 3600
IDS = [f"job-{letter}" for letter in "abcde"]
ERROR = ErrorInfo("ValueError", "broke")
LINES = [Line("t", "one"), Line("t", "two")]
ENDINGS = {
    "success": lambda message, value: Finish(message, State.SUCCESS, value),
    "dead": lambda message, _: Finish(
        message, State.FAILURE, error=ERROR, reason=Reason.ERROR, dead_letter="dead_letter"
    ),
    "dropped": lambda message, _: Finish(message, State.FAILURE, error=ERROR, reason=Reason.ERROR),
    "rejected": lambda message, _: Finish(message, State.REVOKED, error=ERROR, reason=Reason.REJECTED),
    "back": lambda message, _: Requeue(message),
    "front": lambda message, _: Requeue(message, front=True),
    "later": lambda message, _: Delay(message, State.SCHEDULED, HOUR),
    "retry": lambda message, _: Delay(message, State.RETRY, HOUR, ERROR),
    "held": lambda message, _: Hold(message, LINES[0], HOUR, "rule"),
    "held elsewhere": lambda message, _: Hold(message, LINES[1], HOUR, "rule"),
}

ids = st.sampled_from(IDS)
holders = st.sampled_from(["first", "second"])
endings = st.sampled_from(list(ENDINGS))
picks = st.integers(0, 20)


def call(coroutine):
    return run_blocking(on_io_loop(coroutine))


@dataclass
class Expected:
    state: State
    options: Options
    owner: Message | None = None
    value: bytes | None = None
    redeliveries: int = 0
    is_dead: bool = False
    is_revoked: bool = False
    owes_follow_up: bool = False
    #: From a hold until the end of the delivery that has its turn.
    line: Line | None = None
    place: int = 0
    #: While it is held: the fair keys that have had a turn since it was held, or since its own key had one.
    passed_by: set = field(default_factory=set)
    #: While it is behind another job of its order key: the state that it will have afterwards.
    blocked_from: State | None = None
    #: When it last joined the back of its queue, if it has stayed there.
    joined: int | None = None

    def end(self, state):
        self.state, self.is_revoked, self.owes_follow_up = state, False, self.options.follow_up is not None


class Machine(RuleBasedStateMachine):
    def __init__(self, setup):
        super().__init__()
        self.setup = setup
        self.app = App(**setup, result_ttl=0.001)
        backend = self.app.backend
        self.broker, self.jobs, self.features = backend.broker, backend.jobs, backend.features
        self.consumers = {
            name: self.broker.consumer(Subscriber((QUEUE,), name, HOUR, 5)) for name in ("first", "second")
        }
        for consumer in self.consumers.values():
            call(consumer.open())
        self.model = {}
        self.paused = False
        #: Deliveries that were taken from their holder, and outcomes that were stored.
        self.taken_away, self.stored = [], []
        self.values, self.places = itertools.count(), itertools.count()

    def having(self, *states):
        return [id for id, job in self.model.items() if job.state in states]

    def join(self, id, options, state):
        """The model's dict is in the order of enqueuing."""
        self.model[id] = job = Expected(state, options)
        if options.order_key:
            job.state, job.blocked_from = State.SCHEDULED, state
        elif state is State.PENDING:
            job.joined = next(self.places)
        self.pass_order_keys_on()

    def pass_order_keys_on(self):
        taken = set()
        for job in self.model.values():
            if not job.state.is_final and job.options.order_key not in taken:
                taken.add(job.options.order_key)
                if job.blocked_from:
                    job.state, job.blocked_from = job.blocked_from, None

    def held_in(self, line):
        held = [id for id in self.having(State.SCHEDULED) if self.model[id].line == line]
        return sorted(held, key=lambda id: self.model[id].place)

    def consumer_of(self, message):
        return self.consumers[message.token.partition(":")[0]]

    def outcome(self, message, ending):
        return ENDINGS[ending](message, b"%d" % next(self.values))

    @rule(
        batch=st.lists(ids, min_size=1, max_size=3, unique=True),
        delayed=st.sampled_from([False, False, True]),
        priority=st.integers(0, 2),
        lifo=st.booleans(),
        extra=st.sampled_from([{}, {}, {"dedupe_key": "job-key"}, {"follow_up": "step"}, {"discard": True}]),
        fair_key=st.sampled_from([None, None, "a", "b"]),
        order_key=st.sampled_from([None, None, "a", "b"]),
    )
    def enqueue(self, batch, delayed, priority, lifo, extra, fair_key, order_key):
        ordered = Feature.PRIORITY in self.features
        if Feature.FAIR_KEYS in self.features and not lifo:
            extra = {**extra, "fair_key": fair_key}
        if Feature.ORDER_KEYS in self.features and not (lifo and ordered):
            extra = {**extra, "order_key": order_key}
        options, now = Options(priority=priority * ordered, lifo=lifo and ordered, **extra), time.time()
        eta = now + HOUR if delayed else None
        answer = call(self.broker.enqueue([Message(id, "t", QUEUE, b"{}", now, options, eta=eta) for id in batch]))
        for id in batch:
            keyed = [each for each, job in self.model.items() if job.options.dedupe_key and not job.state.is_final]
            if id in self.model:
                continue
            if options.dedupe_key and keyed:
                assert answer[id] == keyed[0]
            else:
                assert id not in answer
                self.join(id, options, State.SCHEDULED if delayed else State.PENDING)

    @rule(holder=holders, want=st.integers(1, 3))
    def claim(self, holder, want):
        ready = [] if self.paused else self.having(State.PENDING)
        self.check_claim(self.take(holder, want, min(want, len(ready))), ready)

    def take(self, holder, want, count):
        claimed = []

        def all_came():
            claimed.extend(call(self.consumers[holder].exchange([], want - len(claimed))).deliveries)
            return len(claimed) >= count

        until(all_came, 10, interval=0.005)
        assert len({message.id for message in claimed}) == len(claimed) == count
        return claimed

    def check_claim(self, claimed, ready):
        for message in claimed:
            job = self.model[message.id]
            assert (job.state, job.redeliveries, job.is_revoked) == (
                State.PENDING,
                message.redeliveries,
                message.revoked,
            )
            job.state, job.owner, joined, job.joined = State.STARTED, message, job.joined, None
            if job.options.fair_key and joined is not None:
                alike = [each for each in map(self.model.get, self.having(State.PENDING)) if each.joined is not None]
                turn = (job.options.fair_key, job.options.priority)
                assert all(
                    each.joined > joined for each in alike if (each.options.fair_key, each.options.priority) == turn
                )
            assert (message.turn and message.turn.line) == job.line
            assert not (job.line and message.turn.is_last and self.held_in(job.line))

        def urgency(id):
            return self.model[id].options.priority or 99

        assert [urgency(message.id) for message in claimed] == sorted(map(urgency, ready))[: len(claimed)]

    @precondition(lambda self: self.having(State.STARTED))
    @rule(line=st.sampled_from(["held", "held elsewhere"]))
    def hold_all(self, line):
        for pick in reversed(range(len(self.having(State.STARTED)))):
            self.settle(pick, line)

    @precondition(lambda self: Feature.FAIR_KEYS in self.features and not (self.paused or self.model))
    @rule(holder=holders, keys=st.lists(st.sampled_from([None, "a", "b"]), min_size=3, max_size=4))
    def throttle_a_backlog(self, holder, keys):
        for id, key in zip(IDS, keys, strict=False):
            self.enqueue([id], False, 0, False, {}, key, None)
        self.claim(holder, len(IDS))
        self.hold_all("held")

    @precondition(lambda self: not self.paused and any(map(self.held_in, LINES)))
    @rule(holder=holders, pick=picks, count=st.integers(1, 3))
    def wake_and_claim(self, holder, pick, count):
        """All that is ready is claimed, so that no credit stays behind."""
        line = _one(list(filter(self.held_in, LINES)), pick)
        held = self.held_in(line)
        count = min(count, len(held))
        call(self.broker.wake([Wake(QUEUE, line, count, HOUR)] * 2))
        want = count + len(self.having(State.PENDING))
        claimed = self.take(holder, want, want)
        woken = [message.id for message in claimed if message.id in held]
        for id in woken:
            self.model[id].state = State.PENDING
        self.check_claim(claimed, self.having(State.PENDING))
        assert len(woken) == count
        for key in {self.model[id].options.fair_key for id in held}:
            own = [id for id in held if self.model[id].options.fair_key == key]
            places = [self.model[id].owner.turn.place for id in own[: len(set(own) & set(woken))]]
            assert places == sorted(set(places))
        self.check_turns([self.model[id].options.fair_key for id in woken], self.held_in(line))
        assert any(self.model[id].owner.turn.is_last for id in woken) == (not self.held_in(line))

    def check_turns(self, served, still_held):
        """No key has two turns while another waits for one."""
        for job in map(self.model.get, still_held):
            if own_turns := served.count(job.options.fair_key):
                assert max(Counter(served).values()) <= own_turns + 1
                job.passed_by.clear()
            else:
                assert max(Counter([*served, *job.passed_by]).values()) == 1
                job.passed_by.update(served)

    @precondition(lambda self: not (self.paused or self.having(State.PENDING)) and self.held_in(LINES[0]))
    @rule(holder=holders, id=ids, fair_key=st.sampled_from([None, "a", "b"]))
    def join_a_line_undelivered(self, holder, id, fair_key):
        if id in self.model:
            return
        options = Options(line=LINES[0], fair_key=fair_key if Feature.FAIR_KEYS in self.features else None)
        call(self.broker.enqueue([Message(id, "t", QUEUE, b"{}", time.time(), options)]))
        self.model[id] = Expected(State.SCHEDULED, options, line=LINES[0], place=next(self.places))

        def has_joined():
            assert not call(self.consumers[holder].exchange([], 1)).deliveries
            return call(self.jobs.get(QUEUE, [id]))[0].state is State.SCHEDULED

        until(has_joined, 10, interval=0.005)

    @precondition(lambda self: self.having(State.STARTED))
    @rule(pick=picks, ending=endings)
    def settle(self, pick, ending):
        job = self.model[id := _one(self.having(State.STARTED), pick)]
        outcome = self.outcome(job.owner, ending)
        result = call(self.consumer_of(job.owner).exchange([outcome], 0))
        assert not result.refused
        assert list(result.revoked) == [outcome] * (job.is_revoked and not outcome.state.is_final)
        if result.revoked:
            return
        self.stored.append(outcome)
        line = outcome.line if isinstance(outcome, Hold) else None
        if line != job.line:
            job.line, job.place = line, next(self.places)
        elif line:
            for each in self.model.values():
                each.passed_by.discard(job.options.fair_key)
        job.passed_by.clear()
        job.state, job.owner, job.is_dead = outcome.state, None, ending == "dead"
        if outcome.state.is_final:
            job.end(outcome.state)
        if ending == "success":
            job.value = outcome.value
            if job.options.discard:
                del self.model[id]
        self.pass_order_keys_on()

    @precondition(lambda self: self.stored)
    @rule(pick=picks)
    def repeat_an_outcome(self, pick):
        outcome = _one(self.stored, pick)
        call(self.consumer_of(outcome.message).exchange([outcome], 0))

    @precondition(lambda self: self.having(State.STARTED))
    @rule(holder=holders)
    def lose_a_holder(self, holder):
        call(self.broker.reset_leases([QUEUE], holder, 0))
        for job in self.model.values():
            if job.owner and job.owner.token.startswith(holder):
                self.taken_away.append(job.owner)
                job.state, job.owner, job.redeliveries = State.PENDING, None, job.redeliveries + 1
                job.line = None

    @precondition(lambda self: self.taken_away)
    @rule(pick=picks, ending=endings)
    def use_a_stale_token(self, pick, ending):
        message = _one(self.taken_away, pick)
        consumer, outcome = self.consumer_of(message), self.outcome(message, ending)
        assert call(consumer.renew([message])).lost == [message]
        call(self.jobs.report([Report(message, b'"stale"', ["stale"])]))
        assert list(call(consumer.exchange([outcome], 0)).refused) == [outcome]

    @precondition(lambda self: self.having(State.STARTED))
    @rule(pick=picks)
    def renew_report_and_recover(self, pick):
        job = self.model[_one(self.having(State.STARTED), pick)]
        consumer = self.consumer_of(job.owner)
        renewal = call(consumer.renew([job.owner]))
        assert (renewal.lost, renewal.revoked) == ([], [job.owner] * job.is_revoked)
        call(self.jobs.report([Report(job.owner, b"1", ["line"])]))
        call(consumer.recover(0))

    @precondition(lambda self: self.model)
    @rule(id=ids)
    def revoke(self, id):
        job = self.model.get(id)
        assert call(self.jobs.revoke(QUEUE, id)) == (job and job.state)
        if job and job.state is State.STARTED:
            job.is_revoked = True
        elif job and job.state in WAITING_STATES:
            job.end(State.REVOKED)
            self.pass_order_keys_on()

    @precondition(lambda self: self.having(State.SCHEDULED, State.RETRY))
    @rule(batch=st.lists(ids, min_size=1, unique=True))
    def run_now(self, batch):
        delayed = {
            id for id in self.having(State.SCHEDULED, State.RETRY) if id in batch and not self.model[id].blocked_from
        }
        assert call(self.jobs.run_now(QUEUE, batch)) == len(delayed)
        for id in delayed:
            self.model[id].state = State.PENDING

    @precondition(lambda self: self.paused or len(self.model) > 2)
    @rule()
    def pause_or_resume(self):
        self.paused = not self.paused
        call(self.broker.set_paused(QUEUE, self.paused))

    @precondition(lambda self: len(self.model) > 2)
    @rule()
    def purge(self):
        waiting = self.having(*WAITING_STATES)
        assert call(self.broker.purge(QUEUE)) == len(waiting)
        for id in waiting:
            self.model[id].end(State.REVOKED)
            if not self.model[id].owes_follow_up:
                del self.model[id]

    @precondition(lambda self: self.having(State.FAILURE))
    @rule(batch=st.lists(ids, min_size=3, unique=True), replay=st.booleans())
    def replay_or_delete(self, batch, replay):
        self.clear_follow_ups()
        dead = [id for id in batch if id in self.model and self.model[id].is_dead]
        # Which of two jobs with one key holds it after a replay is left open.
        # So is whether a replayed job counts as new to its line.
        if replay and any(self.model[id].options.dedupe_key or self.model[id].options.line for id in dead):
            return
        assert call((self.broker.replay if replay else self.broker.delete)(QUEUE, batch)) == len(dead)
        for id in dead:
            options = self.model.pop(id).options
            if replay:
                self.join(id, options, State.PENDING)

    @precondition(lambda self: any(job.owes_follow_up for job in self.model.values()))
    @rule()
    def clear_follow_ups(self):
        owing = {id: job.state for id, job in self.model.items() if job.owes_follow_up}
        _let_the_clock_tick()
        assert {each.message.id: each.state for each in call(self.jobs.follow_ups(QUEUE, 0, 100))} == owing
        if owing:
            call(self.jobs.clear_follow_ups(QUEUE, list(owing.items())))
        for id in owing:
            self.model[id].owes_follow_up = False

    @precondition(lambda self: self.having(State.SUCCESS, State.FAILURE, State.REVOKED))
    @rule()
    def expire(self):
        self.clear_follow_ups()
        _let_the_clock_tick()
        while call(self.jobs.sweep(QUEUE, 0.001)):
            pass
        self.model = {id: job for id, job in self.model.items() if job.is_dead or not job.state.is_final}

    @invariant()
    def every_job_is_in_exactly_one_state(self):
        records = [record for record in call(self.jobs.get(QUEUE, IDS)) if record]
        assert {each.message.id: (each.state, each.value, bool(each.dead_letter)) for each in records} == {
            id: (job.state, job.value, job.is_dead) for id, job in self.model.items()
        }
        assert b'"stale"' not in [record.progress for record in records]
        status = call(self.broker.status(QUEUE))
        assert +Counter(status.counts) == Counter(job.state for job in self.model.values())
        assert status.dead_letters == sum(job.is_dead for job in self.model.values())
        for state in {job.state for job in self.model.values()} if Feature.LISTING in self.features else ():
            listed = call(self.jobs.page(QUEUE, state, None, 100)).items
            assert sorted(record.message.id for record in listed) == sorted(self.having(state))

    @precondition(lambda self: len(self.stored) > 1)
    @rule()
    def nothing_is_left_once_every_job_is_gone(self):
        while self.having(State.STARTED):
            self.settle(0, "success")
        while self.taken_away:
            self.use_a_stale_token(0, "success")
            del self.taken_away[0]
        self.purge()
        self.replay_or_delete(IDS, replay=False)
        self.expire()
        assert not self.model
        for url in {self.setup["url"], self.setup.get("results", "")} - {""}:
            assert [line for line in everything_stored(url, self.setup["namespace"]) if "job-" in line] == []

    def teardown(self):
        for consumer in self.consumers.values():
            call(consumer.close())
        self.app.close()


def _one(items, pick):
    return items[pick % len(items)]


def _let_the_clock_tick():
    time.sleep(0.004)


@pytest.mark.timeout(sized(1800, 180))
@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "rabbitmq", "split"], indirect=True)
def test_the_set_up_agrees_with_the_model(request, setup, tmp_path, monkeypatch):
    # The model expires jobs only when it sweeps, and on Redis an enqueue would do so too.
    monkeypatch.setattr("bullwork.brokers.redis.expiry.Expiry.after_enqueue", AsyncMock())

    def machine():
        name = uuid.uuid4().hex[:12]
        own = {role: f"sqlite:///{tmp_path / name}" for role, url in setup.items() if url.startswith("sqlite")}
        if setup["url"].startswith("postgres"):
            own["url"] = emptied(request.getfixturevalue("postgres_url"))
        return Machine(setup | own | {"namespace": name})

    is_slow = setup["url"].startswith("amqp")
    examples = sized(400, 25) // (5 if is_slow else 1)
    phases = [Phase.generate] if is_slow else [Phase.generate, Phase.shrink]
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=50, phases=phases))
