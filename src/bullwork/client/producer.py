"""Turns calls into messages and hands them to the broker in batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Backend, Feature, Transaction
from bullwork.client import connections, enqueue_middleware
from bullwork.client.batching import Batching
from bullwork.client.job import Job, Origin
from bullwork.client.runtime import Runtime
from bullwork.errors import BrokerUnavailable, InvalidArguments, InvalidOption
from bullwork.model.context import recording_journal
from bullwork.model.debounce import DEFAULT_MAX_FACTOR
from bullwork.model.definition import TaskDefinition
from bullwork.model.journal import Journal
from bullwork.model.keys import GIVEN, KeyRule
from bullwork.model.message import ON_ERROR, Message, Options, new_id, new_ids
from bullwork.model.options import CallOptions, TaskOptions
from bullwork.serialization.parameters import Call, MissingKey
from bullwork.support import clock
from bullwork.support.wrapping import entered

# A call's option becomes its jobs' option of the same name.
_PASSED_ON = [name for name in CallOptions.__struct_fields__ if name in Options.__struct_fields__]
_passed_on = attrgetter(*_PASSED_ON)
_NO_KEYS = KeyRule("", "", "")


class Route:
    """Where one kind of call goes and with what options, worked out once for all its jobs.

    A task keeps its route, but `using()` and `send()` make one for each call, so making one must be cheap.
    """

    def __init__(self, app: Runtime, name: str, definition: TaskDefinition | None, call: CallOptions) -> None:
        """`definition` is None for a task that this app does not know."""
        task, backend = definition.options if definition else None, app.backend
        self._app = app
        self._name = name
        self._call = call
        self.queue = call.queue or app.route(name) or (task and task.queue) or app.default_queue
        self._rule = _key_rule(name, definition, call)
        self._options = _job_options(app, definition, call, self._rule)
        _require_features(backend, name, task, call, self._rule)
        backend.broker.check(self._options)
        #: The task, if its jobs' options depend on their arguments.
        self.keyed = definition if task and (task.limit_key or task.fair_key or task.order_key) else None
        self._clock = backend.broker.clock
        self._countdown = call.countdown or call.debounce
        #: Its jobs hold a time, so the store's clock must have been read recently.
        self._is_timed = bool(self._countdown or call.eta or call.expires_in or call.dedupe_window or call.bull)
        self._has_own_ids = not (call.id or call.numbered or call.dedupe_key or call.bull)
        # A batch may be sent twice, which only a store can recognise. Memory has no round trip or commit to share.
        can_share = self._has_own_ids and Feature.STORE in backend.features and not backend.in_memory
        self._batching = Batching(backend.broker) if can_share else None
        self._is_plain = can_share and not (self._is_timed or self.keyed or call.connection is not None)

    def messages(self, datas: Sequence[bytes], ids: Sequence[str]) -> list[Message]:
        """One message for each data, under the id in the same position. Nothing is stored."""
        call, options, now = self._call, self._options, self._clock.estimate()
        if call.expires_in is not None:
            options = replace(options, expires_at=now + call.expires_in)
        eta = now + self._countdown if self._countdown else call.eta
        if eta is not None and eta <= now:
            eta = None
        name, queue = self._name, self.queue
        messages = [Message(id, name, queue, data, now, options, "", eta) for id, data in zip(ids, datas)]  # noqa: B905
        if self.keyed is not None:
            self._set_keys(self.keyed, messages)
        return messages

    def _set_keys(self, task: TaskDefinition, messages: Sequence[Message]) -> None:
        """Gives each message the keys and the line that follow from its arguments.

        The keys are read from the decoded data, so that they are the ones a worker would find. A message with empty
        data stands for a call that is not known yet, and is skipped.
        """
        by_keys: dict[object, Options] = {}
        for message in filter(lambda each: each.data, messages):
            options = message.options
            try:
                call = task.parameters.decode(message.data)
                limit_key = task.limit_key_of(call)
            except Exception as error:  # Users' validators and serializers run here.
                if options.key_rule or isinstance(error, MissingKey):
                    raise
                continue  # A job with no line is limited all the same, and its worker reports the error.
            if (keys := (limit_key, *task.keys_of(call, self._rule, options))) not in by_keys:
                line = task.line_for(limit_key, options.priority) if task.options.limit_key else options.line
                by_keys[keys] = replace(options, line=line, fair_key=keys[1], order_key=keys[2])
            message.options = by_keys[keys]

    def with_keys(self, options: Options, call: Call, awaited: str = "") -> Options:
        """The options for a job that will be enqueued later, with the fair key and order key of its call added.

        `awaited` names an argument that the call does not have yet. Raises InvalidArguments if a key is in that one.
        """
        assert self.keyed is not None
        for option, path in (("fair_key", self._rule.fair), ("order_key", self._rule.order)):
            if path and path.partition(".")[0] == awaited:
                raise InvalidArguments(
                    f"The {option} of {self._name} is in {awaited!r}, which is not known yet. "
                    f"Give the key with .using({option}=...)."
                )
        fair, order = self.keyed.keys_of(call, self._rule, options)
        return replace(options, fair_key=fair, order_key=order)

    async def enqueue_one(self, data: bytes) -> Job[Any]:
        """Like `enqueue` for one job, and skips that method's steps when none of them applies.

        They would add over a third to the client's own work on each job.
        """
        app = self._app
        has_steps = app.enqueue_middlewares or app.enqueue_wrappers or app.default_connection is not None
        if has_steps or not self._is_plain or recording_journal():
            return (await self.enqueue((data,)))[0]
        assert self._batching is not None
        id, queue = new_id(), self.queue
        try:
            await self._batching.enqueue_one(
                Message(id, self._name, queue, data, self._clock.estimate(), self._options)
            )
        except BrokerUnavailable as error:
            error.enqueued = []
            raise
        return Job(app, id, queue, Origin(self._name, clock.monotonic()))

    async def enqueue(self, datas: Sequence[bytes], seed: str = "") -> list[Job[Any]]:
        """Stores a job for each data, in batches, and returns their handles.

        With a `seed`, the ids are derived from it, so that a durable handler which repeats the call stores nothing
        twice.
        """
        app, queue = self._app, self.queue
        if self._call.id is not None and len(datas) > 1:
            raise InvalidOption("id= names one job, so it cannot be used for several. Enqueue them singly.")
        jobs: list[Job[Any]] = []
        transaction = None
        try:
            if (self._call.connection is not None or app.default_connection is not None) and datas:
                transaction = await connections.join(app, self._call.connection)
            if journal := recording_journal():
                return await self._enqueue_once(journal, datas)
            if self._is_timed:
                await self._clock.now()
            for batch in _batches(datas) if len(datas) != 1 else (datas,):
                if self._call.numbered:
                    last = await (transaction or app.backend.broker).take_numbers(queue, len(batch))
                    ids = [str(number) for number in range(last - len(batch) + 1, last + 1)]
                elif seed and not self._call.id:
                    ids = [f"{seed}{len(jobs) + index:x}" for index in range(len(batch))]
                else:
                    ids = [self._call.id or new_id()] if len(batch) == 1 else new_ids(len(batch))
                messages = self.messages(batch, ids)
                existing = await submit_for_user(app, messages, transaction or (None if seed else self._batching))
                origin = Origin(self._name, clock.monotonic()) if self._has_own_ids else None
                jobs += [Job(app, existing.get(id, id), queue, origin) for id in ids]
        except BrokerUnavailable as error:
            error.enqueued = error.enqueued or jobs
            raise
        return jobs

    async def _enqueue_once(self, journal: Journal, datas: Sequence[bytes]) -> list[Job[Any]]:
        """For a durable handler. The enqueue is recorded in its history, so a later run gets the same jobs."""

        async def enqueue(seed: str) -> list[str]:
            return [job.id for job in await self.enqueue(datas, seed)]

        ids = await journal.enqueue_once(self._name, [(self._name, data) for data in datas], enqueue)
        return [Job(self._app, id, self.queue) for id in ids]


def _job_options(app: Runtime, definition: TaskDefinition | None, call: CallOptions, rule: KeyRule) -> Options:
    """The options that are stored with each job, apart from those that depend on its arguments or on the time."""
    given = {name: value for name, value in zip(_PASSED_ON, _passed_on(call)) if value is not None}  # noqa: B905
    if call.debounce:
        given.setdefault("debounce_max", DEFAULT_MAX_FACTOR * call.debounce)
    if rule is not _NO_KEYS:
        given["key_rule"] = str(rule)
    retries = call.retries
    if definition is not None:
        task = definition.options
        if retries is None:
            # A job that says nothing follows its task, so the usual job stores no options at all.
            retries = task.retries or None
        if retries:
            given.setdefault("backoff", task.backoff)
        # Bull's repeat copies no options of ours to later occurrences, so their workers supply the task's handler.
        if call.on_error or (task.on_error and "repeat" not in (call.bull or ())):
            app.backend.require(Feature.STORE, f"The on_error of {definition.name}")
            given.update(on_error=definition.error_handlers(call.on_error), follow_up=ON_ERROR)
        if task.is_limited and not task.limit_key:
            given["line"] = definition.line_for("", call.priority or 0)
    return Options(max_retries=retries, discard=app.discards_results, native=call.bull, **given)


def _key_rule(name: str, task: TaskDefinition | None, call: CallOptions) -> KeyRule:
    is_fair_given, is_order_given = call.fair_key is not None, call.order_key is not None
    if task is not None and (task.options.fair_key or task.options.order_key or is_fair_given or is_order_given):
        rule = task.key_rule(is_fair_given=is_fair_given, is_order_given=is_order_given)
    elif is_fair_given or is_order_given:
        rule = KeyRule(GIVEN if is_fair_given else "", GIVEN if is_order_given else "", name)
    else:
        return _NO_KEYS
    option = "an order_key" if rule.order else "a fair_key"
    if call.lifo:
        raise InvalidOption(f"{name} has {option}, so its jobs start in order and cannot use lifo.")
    if "repeat" in (call.bull or ()):
        raise InvalidOption(f"{name} has {option}, which Bull's repeat would lose. Use app.schedule.")
    return rule


def _require_features(backend: Backend, name: str, task: TaskOptions | None, call: CallOptions, rule: KeyRule) -> None:
    """Raises Unsupported if the call or its task asks for something that this set-up cannot do."""
    if call.lifo:
        backend.require(Feature.LIFO)
    if call.priority:
        backend.require(Feature.PRIORITY)
    if rule.fair:
        backend.require(Feature.FAIR_KEYS, f"The fair_key of {name}")
    if rule.order:
        backend.require(Feature.ORDER_KEYS, f"The order_key of {name}")
    if call.numbered:
        backend.require(Feature.NUMBERED)
    if call.bull:
        backend.require(Feature.BULL)
    if Feature.STORE not in backend.features:
        for is_asked, what in (
            (call.id, "Keeping a custom id unique"),
            (call.debounce, "Debouncing"),
            (call.dedupe_key, "Deduplication"),
            (task and task.durable, f"The durable task {name}"),
            (task and task.is_limited, f"The limit on {name}"),
        ):
            if is_asked:
                backend.require(Feature.STORE, what)


async def submit(
    app: Runtime, messages: Sequence[Message], through: Transaction | Batching | None = None
) -> Mapping[str, str]:
    """Enqueues one batch of one queue. Maps the id of each deduplicated job to the existing job's."""
    target = through or app.backend.broker
    if not app.enqueue_wrappers:
        return await target.enqueue(messages)
    with entered(wrapper(messages) for wrapper in app.enqueue_wrappers):
        return await target.enqueue(messages)


async def submit_for_user(
    app: Runtime, messages: Sequence[Message], through: Transaction | Batching | None = None
) -> Mapping[str, str]:
    """Like `submit`, but inside the app's enqueue middleware, which sees only the enqueues that users ask for."""
    if not app.enqueue_middlewares:
        return await submit(app, messages, through)
    async with enqueue_middleware.around(app.enqueue_middlewares, messages) as existing:
        existing.update(await submit(app, messages, through))
    return existing


def _batches(datas: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    start = 0
    while start < len(datas):
        batch = datas[start : start + MAX_BATCH]
        while len(batch) > 1 and sum(map(len, batch)) > MAX_BATCH_BYTES:
            batch = batch[: len(batch) // 2]
        yield batch
        start += len(batch)
