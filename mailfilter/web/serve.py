"""The web process: runs uvicorn on sockets that the daemon opened. It exits on SIGTERM or when the daemon exits."""

import asyncio
import socket

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from mailfilter.config.settings import Settings
from mailfilter.engine import Filter
from mailfilter.web.routes import create_application

MAX_CONNECTION_COUNT = 200
MAX_HEADER_LENGTH = 32 << 10
HEADER_READ_TIMEOUT = 30.0
# The daemon sends SIGKILL five seconds after SIGTERM.
_SHUTDOWN_TIMEOUT = 4


class _HeaderTimeoutProtocol(H11Protocol):
    """Adds a timeout for request headers. uvicorn has none, so idle clients could occupy every connection."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.loop.call_later(HEADER_READ_TIMEOUT, self._close_if_waiting, None)

    def _close_if_waiting(self, completed_cycle: object) -> None:
        """Close the connection if no request began after `completed_cycle`, the one complete at the previous check."""
        if self.cycle is completed_cycle:
            self.transport.close()
        elif not self.transport.is_closing():
            self.loop.call_later(
                HEADER_READ_TIMEOUT, self._close_if_waiting, self.cycle.response_complete and self.cycle
            )


def run_web_server(settings: Settings, sockets: list[socket.socket], parent_pipe_fd: int) -> None:
    server = create_web_server(settings)

    async def serve() -> None:
        loop = asyncio.get_running_loop()

        def stop() -> None:
            loop.remove_reader(parent_pipe_fd)
            server.should_exit = True

        loop.add_reader(parent_pipe_fd, stop)
        await server.serve(sockets)

    asyncio.run(serve())


def create_web_server(settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        create_application(Filter(settings=settings)),
        http=_HeaderTimeoutProtocol,
        ws="none",
        lifespan="off",
        # A request line may contain a sign-in token, so uvicorn logs nothing. SecurityMiddleware logs errors.
        access_log=False,
        log_config=None,
        log_level="critical",
        proxy_headers=False,
        server_header=False,
        limit_concurrency=MAX_CONNECTION_COUNT,
        h11_max_incomplete_event_size=MAX_HEADER_LENGTH,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT,
    )
    return uvicorn.Server(config)
