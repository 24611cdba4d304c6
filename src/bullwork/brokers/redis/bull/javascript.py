"""JSON as JavaScript writes it."""

from __future__ import annotations

import re

# An escaped backslash and a whole pair are matched too, so that neither is taken for a lone half.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


def well_formed(json: bytes) -> bytes:
    """Cutting a JavaScript string can leave half of an emoji, which Python's decoder refuses. It becomes
    U+FFFD, as it does whenever Node itself writes such a string out."""
    if b"\\ud" not in json:
        return json
    return _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], json)
