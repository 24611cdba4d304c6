"""The probes and metrics on `--health-port`. They are served by threads, so a slow scrape delays nothing else."""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from bullwork.errors import InvalidOption
from bullwork.integrations import prometheus

log = logging.getLogger("bullwork.supervisor")

_TEXT = "text/plain; charset=utf-8"


@contextmanager
def serving(
    is_live: Callable[[], bool], is_ready: Callable[[], bool], host: str, port: int
) -> Iterator[prometheus.SupervisorCollector]:
    metrics = prometheus.SupervisorCollector()
    pages: dict[str, Callable[[], tuple[HTTPStatus, str, bytes]]] = {
        "/livez": lambda: _probe("live", is_live()),
        "/readyz": lambda: _probe("ready", is_ready()),
        "/metrics": lambda: (HTTPStatus.OK, prometheus.CONTENT_TYPE, prometheus.render(metrics)),
    }
    not_found = (HTTPStatus.NOT_FOUND, _TEXT, f"The pages here are {', '.join(pages)}.\n".encode())

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            page = pages.get(self.path.partition("?")[0].rstrip("/"))
            status, content_type, body = page() if page else not_found
            self.send_response_only(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, format: str, *args: Any) -> None:
            log.debug(format, *args)

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True
        request_queue_size = 64

        def handle_error(self, request: Any, client_address: Any) -> None:
            log.debug("A request to the health port failed.", exc_info=True)

    try:
        server = Server((host.strip(" []"), port), Handler)
    except (OSError, TypeError) as error:
        raise InvalidOption(
            f"Cannot listen on {host} port {port}: {error}. Choose another --health-port or --health-host."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="bullwork-health", daemon=True).start()
        shown = f"[{host.strip(' []')}]" if ":" in host else host
        log.info("Serving %s on http://%s:%d", ", ".join(pages), shown, server.server_address[1])
        try:
            yield metrics
        finally:
            server.shutdown()


def _probe(quality: str, holds: bool) -> tuple[HTTPStatus, str, bytes]:
    if holds:
        return HTTPStatus.OK, _TEXT, f"{quality}\n".encode()
    return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"not {quality}\n".encode()
