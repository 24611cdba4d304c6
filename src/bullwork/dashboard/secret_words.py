"""Which names stand for secrets, and which words only talk about one.

A secret's name is recognised loosely and the exceptions are listed, so whatever nobody thought of stays masked.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+")
# These are found inside longer words too, as in "dbpassword".
_SECRET = re.compile(
    r"passw(?:or)?d|pass_?phrase|passcode|secret|credential|authorization|cookie|card_?number|session_?id|token(?!s)"
    r"|(?:api|private|access|signing|encryption|session|licen[cs]e|master|ssh|hmac|subscription)_?key"
    r"|(?:api|access|refresh|auth|bearer|session|device|push)_?tokens|(?:^|_)(?:x|stripe|webhook)_(?:\w+_)?signature"
    r"|(?:^|_)(?:pwd|pass|auth|pin|t?otp|cv[vc]2?|ssn|jwt|dsn|sig)(?:$|_)"
)
_OTHER_WORDS = re.compile(
    r"secretar(?:y|ies|ial|iat)|secret(?:ion|ive|ory)|tokeni[sz]|tokenomics|passwordless|credentiall?(?:ed|ing)"
    r"|cookiecutter|(?:boarding|first|second|day|season)_pass(?=$|_)"
)
# A name with one of these endings, such as "token_count", holds a fact about a secret and not the secret itself.
# That is not so if it has a linking word, as "passwords_by_name" does.
_FACT = re.compile(
    r"_(?:count|total|length|len|size|limit|budget|usage|cost|rate|type|kind|name|policy|method|provider|scheme|scopes?"
    r"|status|version|enabled|required|ttl|age|lifetime|timeout|expiry|expiration|expires|expires_in|consent|domain"
    r"|[a-z]+(?:ed|es)_(?:at|on))(?:_(?:s|ms|seconds|minutes|hours|days))?$"
)
_LINK = re.compile(r"_(?:by|for|per|to|of|with|and|or)_")

# How a sentence about a secret goes on after its colon. Any other word there may be the secret, however plain it is.
_EXPLANATION = re.compile(
    r"(?i:a|access|already|an|at|authentication|bad|blank|can|can't|cannot|check|connection|could|couldn't|denied|did"
    r"|disabled|does|doesn't|empty|error|expected|expired|expires|failed|field|forbidden|format|has|illegal|inactive"
    r"|incorrect|insufficient|invalid|is|issued|issuer|it|length|locked|malformed|may|mismatch|missing|must|needs"
    r"|never|no|none|not|null|only|permission|please|refused|rejected|request|required|revoked|should|signature|the"
    r"|this|timed|timeout|too|unable|unauthorized|undefined|unexpected|unknown|unrecognized|unsupported"
    r"|value|verification|was|wrong|you|your)(?=[.,;:)]?(?:\s|\Z))"
)


def secret_names(more_words: Iterable[str]) -> Callable[[str], bool]:
    """A name with one of `more_words` in it is secret without exception."""
    more = [snake for word in more_words if (snake := _snake_case(word).strip("_"))]

    @functools.lru_cache(4096)
    def is_secret(name: str) -> bool:
        snake = _snake_case(name)
        is_fact = _FACT.search(snake) and not _LINK.search(snake)
        return any(word in snake for word in more) or bool(not is_fact and _SECRET.search(_OTHER_WORDS.sub("-", snake)))

    return lambda name: is_secret(name[:200])


def is_explanation(text: str, start: int) -> bool:
    return bool(_EXPLANATION.match(text, start))


def _snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()
