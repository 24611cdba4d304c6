"""Reads an AMQP URL."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from yarl import URL

from bullwork.brokers import urls
from bullwork.errors import InvalidOption, did_you_mean

_TLS_PARAMETERS = ("cafile", "capath", "certfile", "keyfile")
_PARAMETERS = (*_TLS_PARAMETERS, "auth", "name")


@dataclass(frozen=True)
class Address:
    label: str
    host: str
    port: int
    tls: ssl.SSLContext | None
    #: For the client library, which takes the credentials and the virtual host from it.
    url: URL = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Address:
        scheme, _, rest = url.partition("://")
        # Up to the last "@", because people paste passwords with "@", "/" and "#" unescaped.
        credentials, _, place = rest.rpartition("@")
        user, _, password = (credentials or "guest:guest").partition(":")
        try:
            parts = urlsplit(f"//{place}")
            host, port = parts.hostname or "localhost", parts.port or (5671 if scheme == "amqps" else 5672)
            vhost = unquote(parts.path[1:]) or "/"
            plain = URL.build(scheme=scheme, user=unquote(user), password=unquote(password), host=host, port=port)
        except ValueError:
            raise InvalidOption(
                f"{urls.masked(url)!r} has no valid host and port. Write 'amqp://user:password@host:5672/vhost'."
            ) from None
        query = {key.strip().lower(): value for key, value in parse_qsl(parts.query)}
        for key in query:
            if key not in _PARAMETERS:
                hint = did_you_mean(key, _PARAMETERS) or f" It takes: {', '.join(_PARAMETERS)}."
                raise InvalidOption(f"An AMQP URL has no parameter {key!r}.{hint}")
            if key in _TLS_PARAMETERS and scheme != "amqps":
                raise InvalidOption(f"{key} is for TLS. Start the URL with 'amqps://'.")
        passed_on = {key: value for key, value in query.items() if key not in _TLS_PARAMETERS}
        return cls(
            f"RabbitMQ {host}:{port}" + ("" if vhost == "/" else f"/{vhost}"),
            host,
            port,
            _tls_context(query) if scheme == "amqps" else None,
            plain.with_path(f"/{quote(vhost, safe='')}", encoded=True).with_query(passed_on),
        )


def _tls_context(query: dict[str, str]) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=query.get("cafile"), capath=query.get("capath"))
        if "certfile" in query:
            context.load_cert_chain(query["certfile"], query.get("keyfile"))
    except OSError as error:
        files = ", ".join(f"{key}={query[key]}" for key in _TLS_PARAMETERS if key in query)
        raise InvalidOption(f"Cannot load the TLS files of the AMQP URL ({files}): {error}.") from None
    return context
