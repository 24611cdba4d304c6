"""Reads an AMQP URL. No error repeats a part that did not parse, since any such part may be a password."""

from __future__ import annotations

import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

import pika
from pika.credentials import ExternalCredentials

from bullwork.errors import InvalidOption, did_you_mean

_TLS_PARAMETERS = ("cafile", "capath", "certfile", "keyfile")
_PARAMETERS = (*_TLS_PARAMETERS, "auth", "name")
_HOST = re.compile(r"[\w.-]+|[0-9a-f:.]+(%.+)?")
_PLACE = re.compile(r"(\[[^]]*\]|[\w.-]*)(:\d*)?(/.*)?", re.DOTALL)
_QUERY_START = re.compile(r"\?(?=\s*[\w-]+\s*=)")
_NO_HOST = "The AMQP URL has no valid host and port. Write 'amqp://user:password@host:5672/vhost'."
_ESCAPE = "In a user name, password or virtual host, write '@' as %40, '/' as %2F and '?' as %3F."


@dataclass(frozen=True)
class Address:
    label: str
    host: str
    port: int
    tls: ssl.SSLContext | None
    vhost: str
    credentials: pika.PlainCredentials | ExternalCredentials = field(repr=False)
    #: The connection's name in RabbitMQ's tools.
    name: str

    @classmethod
    def parse(cls, url: str) -> Address:
        scheme, _, rest = url.partition("://")
        server, parameters = _split_off_query(rest)
        # The credentials reach up to the last "@", because people paste passwords with "@", "/" and "#" unescaped.
        credentials, _, place = server.rpartition("@")
        user, _, password = (credentials or "guest:guest").partition(":")
        if "/" in user:
            raise InvalidOption(f"The AMQP URL has a '/' before its '@', so its host is unclear. {_ESCAPE}")
        try:
            parts = urlsplit(f"//{place}", allow_fragments=False)
            host, port = parts.hostname or "localhost", parts.port or (5671 if scheme == "amqps" else 5672)
            vhost = unquote(parts.path[1:]) or "/"
            host.encode("idna")  # A DNS look-up does this too, and so refuses an empty or overlong label.
        except ValueError:
            raise InvalidOption(_NO_HOST) from None
        if not _HOST.fullmatch(host):
            raise InvalidOption(_NO_HOST)
        query = {key.strip().lower(): value for key, value in parse_qsl(parameters or parts.query)}
        for key in query:
            if key not in _PARAMETERS:
                hint = did_you_mean(key, _PARAMETERS) or f" It takes: {', '.join(_PARAMETERS)}."
                raise InvalidOption(f"The AMQP URL has an unknown parameter.{hint} {_ESCAPE}")
            if key in _TLS_PARAMETERS and scheme != "amqps":
                raise InvalidOption(f"{key} is for TLS. Start the URL with 'amqps://'.")
        if (auth := query.get("auth", "plain").strip().lower()) not in ("plain", "external"):
            raise InvalidOption("In an AMQP URL, auth is 'plain' for a password or 'external' for a certificate.")
        return cls(
            f"RabbitMQ {host}:{port}" + ("" if vhost == "/" else f"/{vhost}"),
            host,
            port,
            _tls_context(query) if scheme == "amqps" else None,
            vhost,
            pika.PlainCredentials(unquote(user), unquote(password)) if auth == "plain" else ExternalCredentials(),
            query.get("name", ""),
        )

    def parameters(self, heartbeat: int) -> pika.ConnectionParameters:
        """What pika needs once the socket is connected. The caller limits the time."""
        return pika.ConnectionParameters(
            virtual_host=self.vhost,
            credentials=self.credentials,
            heartbeat=heartbeat,
            client_properties={"product": "bullwork"} | ({"connection_name": self.name} if self.name else {}),
            socket_timeout=None,
            stack_timeout=None,
            # pika ends the connection if a message is over its limit, and that message would then block its queue.
            max_inbound_message_body_size=pika.ConnectionParameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT,
        )


def _split_off_query(rest: str) -> tuple[str, str]:
    """The query starts at the first "?name=" after a host, since a parameter may hold an "@" and a password a "?"."""
    for mark in _QUERY_START.finditer(rest):
        if _PLACE.fullmatch(rest[: mark.start()].rpartition("@")[2]):
            return rest[: mark.start()], rest[mark.end() :]
    return rest, ""


def _tls_context(query: dict[str, str]) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=query.get("cafile"), capath=query.get("capath"))
        if "certfile" in query:
            context.load_cert_chain(query["certfile"], query.get("keyfile"))
    except OSError as error:
        files = ", ".join(f"{key}={query[key]}" for key in _TLS_PARAMETERS if key in query)
        raise InvalidOption(f"Cannot load the TLS files of the AMQP URL ({files}): {error}.") from None
    return context
