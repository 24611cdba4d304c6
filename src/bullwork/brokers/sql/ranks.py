"""One index on (queue, state, rank, position) orders the jobs of every state. These are the ranks."""

from __future__ import annotations

import math

from bullwork.model.message import DEFAULT_RESULT_TTL

#: The rank of a pending job without a priority, which runs after all others.
NO_PRIORITY = 2**31
#: Added to the priority of a pending job whose position is a round. See contracts/keys.py.
FAIR = 2**32
#: The rank of a scheduled job that waits behind another with its order key. No other rank is as high.
BLOCKED = 2**60
#: Added to the place of a held job that has a fair key, so that one look-up finds the first job without such a key.
KEYED_PLACES = 2**40
#: The rank of a failure that is kept until someone deals with it.
DEAD_LETTER = 1


def kept_for(result_ttl: float | None) -> int:
    """The rank of any other finished job, which is minus the milliseconds for which it must be kept.

    Within one rank, the index is then in order of expiry. So a sweep finds what is due without a second index, which
    every settle would have to write.
    """
    return -max(math.ceil((DEFAULT_RESULT_TTL if result_ttl is None else result_ttl) * 1000), 1)
