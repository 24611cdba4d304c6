"""Reads broker URLs, and keeps their passwords out of everything that is shown."""

from __future__ import annotations

import re

from bullwork.brokers.registry import BY_SCHEME, SCHEME_ALIASES
from bullwork.errors import InvalidOption, did_you_mean

UNMASK_SQLALCHEMYS = "For a URL of SQLAlchemy's, pass url.render_as_string(hide_password=False)."

# Only what is known to be harmless is shown, since a password can end up in any part of a mistyped URL.
_HOST = r"(\[[\w:.%]+\]|[\w.-]*|(%2[Ff][\w.-]+)+)(:\d+)?"
_PLACE = re.compile(rf"{_HOST}(, ?{_HOST})*(/[^\s=,;:]*)?|/[^=]*")
#: These are suggested in errors but not accepted, since the rest of such a URL may have to change too.
_CELERY_SCHEMES = {"redis+socket": "unix", "sentinel": "redis+sentinel", "pyamqp": "amqp", "librabbitmq": "amqp"}
#: Celery takes several URLs, with semicolons between them. All but the last could be mistaken for a password.
_NEXT_URL = re.compile(r";\s*[a-z+]*(amqp|redis|sentinel)[a-z+]*://", re.IGNORECASE)
_USER = re.compile(r"[\w.%-]*")
_OPEN_PARAMETER = re.compile(
    r"(db|name|client_name|(sentinel_)?username|socket_\w+|ca(file|path)|(ssl_)?(cert|key)file"
    r"|host(addr)?|port|dbname|user|service|ssl(mode|cert|rootcert)?|application_name|connect_timeout|listen"
    r"|max_connections|target_session_attrs"
    r"|ssl_(ca_certs|ca_path|cert_reqs|check_hostname|min_version|(in|ex)clude_verify_flags))=[^=;]*",
    re.IGNORECASE,
)
_SECRET_PARAMETER = re.compile(r"(sentinel_|ssl_?)?password=", re.IGNORECASE)


def split_query(rest: str) -> tuple[str, str]:
    """Splits what follows `://` at the `?` that starts its parameters."""
    location, _, query = rest.partition("?")
    if "@" in query.partition("=")[0]:
        # People paste passwords with "@", "/", "#" and "?" unescaped.
        cut = rest.index("@", len(location))
        location, _, query = rest[cut:].partition("?")
        location = rest[:cut] + location
    return location, query


def masked(url: str) -> str:
    """The URL with `***` in place of whatever may be secret. If its parts are unclear, only the scheme is shown."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() not in BY_SCHEME:
        return "***"
    location, query = split_query(rest)
    if "@" in query and not (_OPEN_PARAMETER.match(query) or _SECRET_PARAMETER.match(query)):
        return f"{scheme}://***"
    credentials, at, place = location.rpartition("@")
    if not _PLACE.fullmatch(place):
        return f"{scheme}://***"
    user, colon, _ = credentials.partition(":")
    login = f"{user}:***@" if colon and _USER.fullmatch(user) else at and "***@"
    return f"{scheme}://{login}{place}{query and '?'}{'&'.join(map(_masked_parameter, filter(None, query.split('&'))))}"


def _masked_parameter(parameter: str) -> str:
    if _OPEN_PARAMETER.fullmatch(parameter):
        return parameter
    secret = _SECRET_PARAMETER.match(parameter)
    return f"{secret[0]}***" if secret else "***"


def normalised(url: object) -> str:
    """The URL without the spaces or quotes around it, and with a known scheme in lower case.

    No error quotes it: there is no telling where the password is in a text that is not a URL.
    """
    if not isinstance(url, str):
        fix = f" {UNMASK_SQLALCHEMYS}" if hasattr(url, "render_as_string") else ""
        raise InvalidOption(f"A broker URL must be a string, not a {type(url).__name__}.{fix}")
    text = url.strip().lstrip("\ufeff")
    # Docker's --env-file keeps the quotes that a shell would remove.
    if text[:1] in ('"', "'") and text.endswith(text[0]):
        text = text[1:-1].strip()
    scheme, separator, rest = text.partition("://")
    if not separator:
        raise InvalidOption(
            "That is not a broker URL, as it has no scheme. Write one like 'sqlite:///jobs.db', "
            "'postgresql://localhost/shop', 'redis://localhost:6379' or 'amqp://localhost'."
        )
    scheme = SCHEME_ALIASES.get(scheme.lower(), scheme.lower())
    if scheme not in BY_SCHEME:
        hint = (
            did_you_mean(_CELERY_SCHEMES.get(scheme, scheme), BY_SCHEME) or f" The schemes are: {', '.join(BY_SCHEME)}."
        )
        raise InvalidOption(f"The broker URL has an unknown scheme.{hint}")
    if _NEXT_URL.search(rest):
        raise InvalidOption(
            "The broker URL is a list of URLs, which bullwork does not take. Give one address, such as that of a load "
            "balancer. For Sentinel or Cluster, give one URL with commas between its hosts."
        )
    return f"{scheme}://{rest}"
