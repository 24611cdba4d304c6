"""Stored values as no well-behaved client would write them."""

import json

from hypothesis import strategies as st

_EDGES = [0, -1, 2**31, 2**53 + 1, 2**63 - 1, 2**63, -(2**63) - 1, 10**400, 1e308, -1e308, 5e-324, 0.5]

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-5, 100),
    st.sampled_from(_EDGES),
    st.floats(),
    st.text(st.characters(), max_size=8),
    st.sampled_from(["\ud800", "\0", "fixed", "exponential", "1e999", "NaN"]),
)
json_values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


def as_json(values):
    """With what Python's and JavaScript's writers let through: NaN, and halves of surrogate pairs."""
    return values.map(lambda value: json.dumps(value).encode())


def objects_with(*keys, values=json_values):
    return st.dictionaries(st.sampled_from(keys), values, max_size=3)


any_bytes = st.one_of(
    st.binary(max_size=30),
    as_json(json_values),
    st.sampled_from([b"", b"\xef\xbb\xbf{}", b"undefined", b'"\xff"', b"inf", b"nan"]),
    st.sampled_from([b"[", b'{"a":']).map(lambda opening: opening * 20_000),
)

_backoffs = st.fixed_dictionaries(
    {"kind": st.sampled_from(["fixed", "exponential", "cumulative"]), "delay": scalars},
    optional={"cap": scalars, "jitter": st.booleans()},
)
#: Objects with the keys of bullwork's own stored options.
own_options = objects_with(
    "max_retries", "backoff", "time_limit", "expires_at", "priority", "lifo", "discard", "dedupe_key",
    "dedupe_window", "follow_up", "headers", "native", "fault", "foreign",
    values=scalars | json_values | _backoffs,
)  # fmt: skip
