"""Turns the errors of PostgreSQL and its driver into bullwork's, and says which are worth another try."""

from __future__ import annotations

import re

from bullwork.brokers import urls
from bullwork.brokers.postgres.address import Address
from bullwork.brokers.postgres.connection import ServerError
from bullwork.errors import BrokerRefused, BrokerUnavailable

#: For how many seconds a call is tried again if its connection failed.
RETRY_WINDOW = 3.0
#: For how many seconds a call is tried again if it met a lock.
LOCK_TIMEOUT = 30.0

# These are prefixes of SQLSTATE codes. The first four mean that the connection was lost or idle for too long, or that
# the server was shut down or is no longer the primary. The rest mean that the schema was dropped or migrated.
_NEEDS_NEW_CONNECTION = ("08", "57P", "25006", "25P03", "3F000", "42883", "42P01", "26000", "0A000")
# A wait for a lock has timed out, or there was a deadlock with a user's transaction.
_CONTENDED = ("55P03", "40")
# libpq gives no code for a failure to log in, so that is recognized by its text.
_DENIED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|no such (database|user)|permission denied"
    r"|not permitted to log in|certificate|invalid .* value|does not support SSL|unsupported startup parameter"
    r"|bad value|could not match|service .* not found|unrecognized configuration"
)
_LIBPQS_ADVICE = re.compile(r"^connection failed: | Is the server running [^?]*\?| This probably means [^.]*\.")


def affects_every_connection(error: Exception) -> bool:
    """After a failover, for example, all the open connections may still lead to the old primary."""
    return isinstance(error, ServerError) and error.code.startswith(_NEEDS_NEW_CONNECTION)


def translate(error: Exception, label: str, address: Address) -> tuple[BrokerUnavailable, float]:
    """Returns the error to raise, and for how many seconds the call is worth trying again."""
    text = _LIBPQS_ADVICE.sub("", " ".join(str(error).split())).rstrip(".")
    is_denied = bool(_DENIED.search(text))
    if address.label.endswith("://***"):
        # The URL is so unclear that what we took for a host, a user or a database may hold the password.
        text = re.sub(r"""".*"|'.*'""", "***", text)
    code = error.code if isinstance(error, ServerError) else "08006"
    if code == "42501":
        fix = "Grant this role the use of the schema bullwork and of what is in it, as docs/postgresql.md shows."
        return BrokerRefused(f"{label} refused us: {text}. {fix}"), 0
    if is_denied and code.startswith("08"):
        fix = "Check the URL, and its user, password and database."
        if address.settings.get("password") == "***":
            fix = f"The URL's password is three stars. {urls.UNMASK_SQLALCHEMYS}"
        return BrokerRefused(f"{label} refused us: {text}. {fix}"), 0
    if code.startswith(_NEEDS_NEW_CONNECTION):
        fix = "Check that it is running and reachable, and has connections to spare."
        return BrokerUnavailable(f"{label} is unavailable: {text}. {fix}"), RETRY_WINDOW
    if code.startswith(_CONTENDED):
        return BrokerUnavailable(
            f"{label} has kept a lock for {LOCK_TIMEOUT:g} s: {text}. An open transaction may have "
            "enqueued the same id or dedupe key, have made a debounced call for this job, or be holding up a "
            "migration. Commit it first."
        ), LOCK_TIMEOUT
    return BrokerUnavailable(f"{label} answered with an error: {text}."), 0
