"""Serves a dashboard by itself, with uvicorn."""

from __future__ import annotations

import socket

import uvicorn

from bullwork import BullworkError
from bullwork.dashboard.application import Dashboard


class Server(uvicorn.Server):
    """Binds when it is made, so that a taken port is a plain error and `url` is true before it runs."""

    def __init__(self, dashboard: Dashboard, host: str, port: int) -> None:
        super().__init__(
            uvicorn.Config(
                dashboard,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_graceful_shutdown=10,
            )
        )
        self._dashboard = dashboard
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family)
        except OSError as error:
            raise BullworkError(
                f"Cannot listen on {host} port {port}: {error.strerror}. Choose another with --host or --port."
            ) from None
        # Connections inherit this. Without it each small reply waits 40 ms for the client's delayed ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}/"

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([self._socket])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._dashboard.close()
        await super().shutdown([self._socket])
