"""A job's traceback is put together from kept parts, and must still be the one that Python prints."""

import itertools
import json
import traceback

import pytest

from bullwork.worker import tracebacks
from bullwork.worker.tracebacks import format_traceback


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Empty(Exception):
    def __len__(self):
        return 0


class Unhashable(type):
    __hash__ = None


class OfUnhashableClass(Exception, metaclass=Unhashable):
    pass


def throw(error, cause=None, context=None):
    try:
        if context is not None:
            throw(context)
    finally:
        if cause is not None:
            raise error from cause
        raise error


def hiding_its_context(text):
    try:
        {}[text]
    except KeyError:
        raise ValueError(text) from None


def with_a_note(text):
    error = ValueError("noted")
    if text:
        error.add_note(text)
    throw(error)


def in_a_circle(text):
    one, other = ValueError(text), KeyError(text)
    other.__cause__ = one
    throw(one, other)


def recursing(depth):
    return recursing(depth - 1) if depth else 1 / 0


FAILURES = {
    "plain": lambda text: throw(ValueError(text)),
    "of either class": lambda text: throw(KeyError(text) if text else OSError(2, text)),
    "at either place in a line": lambda text: 1 / len(text) + 1 / 0,
    "from a library": lambda text: json.loads(text + "}"),
    "with a cause": lambda text: throw(ValueError(text), cause=KeyError(text)),
    "with a context": lambda text: throw(ValueError(text), context=KeyError(text)),
    "with both": lambda text: throw(ValueError(text), OSError(text), KeyError(text)),
    "with a special cause": lambda text: throw(ValueError(text), ExceptionGroup(text, [KeyError(text)])),
    "hiding its context": hiding_its_context,
    "with a note": with_a_note,
    "in a circle": in_a_circle,
    "recursing": lambda text: recursing(len(text)),
    "unprintable": lambda text: throw(Unprintable(text)),
    "of an unhashable class": lambda text: throw(OfUnhashableClass(text)),
    "false": lambda text: throw(Empty(text), KeyError(text)),
    "with a suggestion": lambda text: getattr(json, text),
    "of syntax": lambda text: compile(f"{text} (", "<text>", "exec"),
    "of one code in many files": lambda text: exec(compile("1 / 0", f"<{text}>", "exec")),
}


@pytest.mark.parametrize("fail", FAILURES.values(), ids=FAILURES)
def test_it_is_the_text_that_python_gives(fail):
    for text in ("first", "", "two\nlines\n", "laods", "first", ""):
        with pytest.raises(Exception) as caught:
            fail(text)
        assert format_traceback(caught.value, caught.tb) == "".join(traceback.format_exception(caught.value))


def test_what_is_kept_is_bounded():
    for number in range(tracebacks._MOST_CACHED + 1):
        format_traceback(type(f"Error{number}", (Exception,), {})(), None)
    assert 0 < len(tracebacks._prefixes) <= tracebacks._MOST_CACHED


def test_nothing_of_a_message_that_changes_is_kept():
    class Changing(Exception):
        def __str__(self):
            return next(self.args[0])

    format_traceback(Changing(itertools.chain(["late"], itertools.repeat("a secret, late"))), None)
    assert format_traceback(Changing(itertools.repeat("another")), None).endswith("Changing: another\n")


def test_python_decides_about_an_error_whose_attributes_raise(monkeypatch):
    """Its later releases print the frames of one, and its earlier ones raise."""

    class Response(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    monkeypatch.setattr(traceback, "format_exception", lambda *args: ["as Python has it"])
    assert format_traceback(Response(), None) == "as Python has it"
