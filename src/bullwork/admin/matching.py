"""Whether a job is one that a search asks for. Stores only hand out jobs, so every set-up matches alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

import msgspec

from bullwork.brokers.contracts import Brief
from bullwork.client.info import JobInfo
from bullwork.errors import InvalidOption
from bullwork.model.definition import TaskDefinition, stored_names
from bullwork.model.plain import plain
from bullwork.serialization import codec
from bullwork.support import checks

#: A value in a job's data, as lower-case text, after the names that lead to it: (".order.id", "1041").
Argument = tuple[str, str]

_LONGEST_TEXT = 1000
_TERM = re.compile(r'(?:(?P<name>[\w.-]+) ?= ?)?(?:["“](?P<quoted>[^"”]*)["”]?|(?P<word>\S+))')
_NAME = re.compile(rb'"([^"\\]{1,200}+)":')
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,14})\.[0-9]+")
# However JSON is written, these characters stand for themselves in it.
_VERBATIM = re.compile(r"[a-z0-9]+")


class Criteria:
    """All that is given must match. `SearchKeywords` says what each one means."""

    def __init__(
        self,
        text: str | None = None,
        *,
        task: object = None,
        known_tasks: Mapping[str, TaskDefinition] = {},
        data: Any = None,
        error: str | None = None,
        workflow: str | None = None,
        since: datetime | None = None,
        retried: bool = False,
    ) -> None:
        self._since = None if since is None else checks.moment("since", since)
        self._least_retries = int(checks.flag("retried", retried))
        self._is_wanted_task = _task_test(task, known_tasks)
        self._id_prefix = "" if workflow is None else f"{workflow}."
        self._terms = list(_terms(_checked_text("text", text)))
        self._values = [] if data is None else _wanted_values(data)
        # Stores keep an error's type apart from its message.
        self._error_parts = [_Phrase(part) for part in _checked_text("error", error).split(": ") if part]
        texts = [each.text for each in self._terms + self._error_parts] + [each.text for each in self._values]
        #: Whether anything is asked of a job's data or error.
        self.reads_contents = bool(texts)
        self._fragments = [(part, _finder_of(part)) for text in texts for part in _VERBATIM.findall(text)]

    def may_match(self, job: Brief) -> bool:
        """True of every job that matches. Most others are ruled out without decoding their data."""
        if not (self._is_wanted_task(job.task) and job.id.startswith(self._id_prefix)):
            return False
        if self._fragments:
            stored = (job.data + f" {job.task} {job.error}".encode(errors="replace")).lower()
            id = job.id.lower()
            for fragment, find in self._fragments:
                if not (find(stored) or (fragment in id and fragment in _VERBATIM.findall(id))):
                    return False
        return self._matches(job.id, job.task, lambda: plain(job.data), job.error)

    def matches_job(self, job: JobInfo) -> bool:
        if not (self._is_wanted_task(job.task) and job.id.startswith(self._id_prefix)):
            return False
        if job.retries < self._least_retries or (self._since and _last_active(job) < self._since):
            return False
        return self._matches(job.id, job.task, lambda: job.data, str(job.error or ""))

    def matches_error(self, error: str) -> bool:
        """Checks the `error` criterion alone."""
        folded = _folded(error)
        return all(part.is_in(folded) for part in self._error_parts)

    def _matches(self, id: str, task: str, read_data: Callable[[], Any], error: str) -> bool:
        if self._error_parts and not self.matches_error(error):
            return False
        id, about = id.lower(), f"{task.lower()}\n{_folded(error)}"
        terms = [term for term in self._terms if not (term.is_in(about) or term.is_word_of(id))]
        if not (terms or self._values):
            return True
        arguments = _arguments(read_data())
        return all(each.is_among(arguments) for each in self._values) and all(
            term.is_among(arguments) for term in terms
        )


def blank_secrets(jobs: list[Brief], is_secret: Callable[[str], bool]) -> None:
    """Empties each string and number that has a secret's name, before the jobs are matched.

    Otherwise a right guess at part of a secret that many jobs share would make the search read and redact all those
    jobs, and the time that this takes would confirm the guess.
    """
    names = {name for job in jobs for name in _NAME.findall(job.data)}
    if secret := sorted(re.escape(name) for name in names if is_secret(name.decode(errors="replace"))):
        values = re.compile(rb'("(?:%s)": ?)(?:"(?:[^"\\]++|\\.)*+"|-?[0-9][0-9.eE+-]*)' % b"|".join(secret))
        for job in jobs:
            job.data = values.sub(lambda found: found[1] + b'""', job.data)


class _Phrase:
    """Text that may match inside longer text, though never in the middle of a number: 104 is not in 1041."""

    def __init__(self, text: str) -> None:
        self.text = text
        escaped = re.escape(text)
        before = r"(?<![0-9])" if text[0].isdigit() else ""
        after = r"(?![0-9])" if text[-1].isdigit() else ""
        # A number must not run on into letters, or it would match by chance inside random ids.
        self._anywhere = re.compile(before + escaped + (r"(?![0-9a-z])" if text.isdigit() else after))
        self._as_word = re.compile(rf"(?<![^\W_]){escaped}(?![^\W_])")

    def is_in(self, text: str) -> bool:
        return self.text in text and bool(self._anywhere.search(text))

    def is_word_of(self, id: str) -> bool:
        return self.text in id and bool(self._as_word.search(id))

    def is_among(self, arguments: list[Argument]) -> bool:
        return self.is_in("\n".join(map("\n".join, arguments)))


class _Value:
    """Matches a whole value. If it has a name, the value must have that name, at any depth."""

    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._forms = {text, _as_text(float(text))} if _NUMBER.fullmatch(text) else {text}
        #: What a stored value that is equal must contain.
        self.text = text.partition(".")[0] if len(self._forms) > 1 else text

    def is_among(self, arguments: list[Argument]) -> bool:
        return any(value in self._forms and name.endswith(self._name) for name, value in arguments)


class _Assignment(_Phrase):
    """`name=value` as typed: an argument with that value, or those very characters, as in a URL or an error."""

    def __init__(self, name: str, text: str) -> None:
        super().__init__(text)
        self._value, self._literal = _Value(f".{name}", text), _Phrase(f"{name}={text}")
        self.text = self._value.text

    def is_in(self, text: str) -> bool:
        return self._literal.is_in(text)

    def is_word_of(self, id: str) -> bool:
        return self._literal.is_word_of(id)

    def is_among(self, arguments: list[Argument]) -> bool:
        return self._value.is_among(arguments) or super().is_among(arguments)


def _finder_of(fragment: str) -> Callable[[bytes], object]:
    """Returns a function that looks for the fragment in stored JSON.

    A number must not have other digits beside it, because a short number is part of a longer one in nearly every job.
    The one exception is a digit before it that ends a JSON escape.
    """
    whole = rf"(?![0-9])(?:(?<![0-9]{fragment})|(?<=\\u....{fragment}))" if fragment.isdigit() else ""
    return re.compile(f"{fragment}{whole}".encode()).search


def _terms(text: str) -> Iterator[_Phrase]:
    for found in _TERM.finditer(text):
        # People paste text from a ticket, such as "(order: #1041)?".
        word = found["word"] and (found["word"].strip("#:,;.'?!()") or found["word"])
        if value := word or found["quoted"].strip():
            yield _Assignment(found["name"], value) if found["name"] else _Phrase(value)


def _last_active(job: JobInfo) -> float:
    times = (job.enqueued_at, job.started_at, job.finished_at, *(each.finished_at for each in job.attempts[-1:]))
    return max((time.timestamp() for time in times if time), default=0.0)


def _task_test(task: object, known: Mapping[str, TaskDefinition]) -> Callable[[str], bool]:
    if task is None:
        return lambda name: True
    if isinstance(task, str):
        part = checks.task_name(task).lower()
        aliases = {name for name, each in known.items() if part in each.name.lower()}
        return lambda name: part in name.lower() or name in aliases
    tasks = list(task) if isinstance(task, Iterable) else [task]
    # A name in a list means exactly that name. Only a task object brings its aliases.
    return {name for each in tasks for name in stored_names(each, {})}.__contains__


def _wanted_values(data: Any) -> list[_Value]:
    try:
        arguments = _arguments(codec.decode(codec.encode(data)))
    except codec.CodecError as error:
        raise InvalidOption(f"data cannot be searched for: {error}.") from None
    return [] if arguments == [("", "{}")] else [_Value(*each) for each in arguments]


def _arguments(data: Any) -> list[Argument]:
    """Flattens the data into named values. The items of a list take the name of the list."""
    found: list[Argument] = []
    waiting = [("", data)]
    for name, value in waiting:
        if type(value) is dict and value:
            waiting += [(f"{name}.{key}", item) for key, item in value.items()]
        elif type(value) is list and value:
            waiting += [(name, item) for item in value]
        else:
            found.append((name.lower(), _as_text(value)))
    return found


def _as_text(value: Any) -> str:
    """Gives the same text for 1041, 1041.0 and "1041"."""
    if type(value) is str:
        return _folded(value)
    if type(value) is bytes:
        return _folded(value.decode(errors="replace"))
    is_whole = type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 1e15)
    return str(int(value)) if is_whole else msgspec.json.encode(value).decode()


def _folded(text: str) -> str:
    return " ".join(text.lower().split())


def _checked_text(option: str, text: object) -> str:
    if not isinstance(text, str | None):
        raise InvalidOption(f"{option} must be a string, not {text!r}.")
    if text and len(text) > _LONGEST_TEXT:
        raise InvalidOption(f"{option} is {len(text):,} characters long; the limit is {_LONGEST_TEXT:,}.")
    return _folded((text or "").replace("\ufeff", ""))
