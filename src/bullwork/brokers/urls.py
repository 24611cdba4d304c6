"""Reads broker URLs, and keeps their passwords out of everything that is shown."""

from __future__ import annotations

import re

from bullwork.errors import InvalidOption, did_you_mean

FAMILIES = {
    "memory": "memory",
    "sqlite": "sqlite",
    "redis": "redis",
    "rediss": "redis",
    "unix": "redis",
    "redis+sentinel": "redis",
    "rediss+sentinel": "redis",
    "redis+cluster": "redis",
    "rediss+cluster": "redis",
    "amqp": "rabbitmq",
    "amqps": "rabbitmq",
}

# Greedy up to the last "@", because people paste passwords with "@", "/" and "#" unescaped.
_CREDENTIALS = re.compile(r"^((?:[^:/@]*:/+)?[^:@]*:).*@", re.DOTALL)
_LONE_SECRET = re.compile(r"(://)[^:/]*@")
_SECRET_PARAMETER = re.compile(r"([?&][^=&]*password=)[^&]*", re.IGNORECASE)


def masked(url: str) -> str:
    url = _SECRET_PARAMETER.sub(r"\1***", url)
    scheme, separator, rest = url.partition("://")
    if separator and ":" not in rest.rpartition("@")[0]:
        return _LONE_SECRET.sub(r"\1***@", url)
    return _CREDENTIALS.sub(r"\1***@", scheme + separator + rest)


def normalised(url: object) -> str:
    """The URL without the spaces around it, and with a known scheme in lower case."""
    if not isinstance(url, str):
        raise InvalidOption(f"A broker URL must be a string, not a {type(url).__name__}.")
    text = url.strip().lstrip("\ufeff")
    scheme, separator, rest = text.partition("://")
    if not separator:
        raise InvalidOption(
            f"{masked(text)!r} is not a broker URL. Write one like 'sqlite:///jobs.db', "
            "'redis://localhost:6379' or 'amqp://localhost'."
        )
    if scheme.lower() not in FAMILIES:
        hint = did_you_mean(scheme, FAMILIES) or f" The schemes are: {', '.join(FAMILIES)}."
        raise InvalidOption(f"The broker URL {masked(text)!r} has an unknown scheme.{hint}")
    return f"{scheme.lower()}://{rest}"


def family(url: str) -> str:
    return FAMILIES[url.partition("://")[0]]
