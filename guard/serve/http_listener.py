"""uvicorn on a socket of ours, in our event loop, with no patience for stalled clients."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from guard.serve.access import Address, Tls

_FLUSH_SECONDS = 2  # for the last responses to leave, after the drain
_LINGER_SECONDS = 1  # shorter, so that it never holds up a shutdown


@asynccontextmanager
async def http_listener(
    app: ASGIApp, address: Address, client_timeout: float, tls: Tls | None = None
) -> AsyncIterator[Address]:
    """Serve within the context. Gives the address that was bound, since port 0 means any."""
    secure: dict[str, Any] = {"ssl_certfile": tls.cert, "ssl_keyfile": tls.key} if tls else {}
    if tls and tls.client_ca:
        secure |= {"ssl_ca_certs": str(tls.client_ca), "ssl_cert_reqs": ssl.CERT_REQUIRED}
    config = uvicorn.Config(
        _lingering(app),
        http=_ImpatientProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=client_timeout,  # type: ignore[arg-type]
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        **secure,
    )
    server = _Server(config)
    with address.listen() as listening:
        serving = asyncio.create_task(server.serve([listening]))
        try:
            yield replace(address, port=listening.getsockname()[1])
        finally:
            server.should_exit = True
            await serving


def _lingering(app: ASGIApp) -> ASGIApp:
    """Discard the rest of a request that was answered unread, before its connection can close.

    Closing on unread bytes resets the connection, and the client loses the answer.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        unread = True

        async def noting_the_end() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def ending_last(message: Message) -> None:
            if unread and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LINGER_SECONDS):
                        while unread:
                            await noting_the_end()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, noting_the_end, ending_last)

    return serve


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals are the sidecar's, which drains both doors together


class _ImpatientProtocol(H11Protocol):
    """uvicorn would wait for ever on a client that never ends its headers, or stops reading."""

    _patience: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # asyncio leaves this off on a socket of ours, and a body then waits 40 ms for an ACK.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._start_waiting()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_waiting()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._patience:
            self._patience.cancel()

    def _start_waiting(self) -> None:
        if self._patience:
            self._patience.cancel()
        self._patience = self.loop.call_later(self.timeout_keep_alive, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        between_requests = self.cycle is None or self.cycle.response_complete
        if between_requests or self.flow.write_paused:
            self.transport.abort()
