"""One HTTP request and its response, whole or as server-sent events."""

import asyncio
import json
from collections.abc import Coroutine, Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from guard.core.errors import UpstreamError
from guard.serve.failures import Failure, Refused, upstream_body
from guard.serve.gate import request_id

_FAILURE_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1", "connection": "close"},
}
# The rest of an upstream's headers describe its own connection.
_PASSED_ON = ("content-type", "retry-after", "www-authenticate", "x-should-retry", "x-ratelimit-")


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request = Request(scope, receive)
        self._send = send
        self._streaming = False
        self._answered = False
        self.id = request_id(self._request.headers.get("x-request-id"))
        self.authorization = self._request.headers.get("authorization", "")

    async def read(self, limit: int) -> bytes:
        too_large = Refused("too_large", f"body: is larger than the limit of {limit} bytes")
        if int(self._request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for piece in self._request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
        return bytes(body)

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Do the work, or cancel it and raise `ClientDisconnect` if the client hangs up first."""
        try:
            async with asyncio.TaskGroup() as tasks:
                watch = tasks.create_task(self._watch())
                await work
                watch.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

    async def reply(self, body: Any) -> None:
        await self._respond(200, _encode(body), {})

    async def event(self, body: Any) -> None:
        """The headers wait for the first event, so that a refusal still has its own status."""
        if not self._streaming:
            self._streaming = True
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
                (b"x-request-id", self.id.encode()),
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        data = b"data: " + _encode(body) + b"\n\n"
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end_events(self) -> None:
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        self._answered = True

    async def fail(self, failure: Failure, cause: Exception | None = None) -> None:
        upstream = cause if isinstance(cause, UpstreamError) else None
        if self._answered:
            return
        if self._streaming:
            await self.event((upstream_body(upstream) if upstream else None) or failure.to_json())
            await self.end_events()
        elif upstream:
            headers = {name.lower(): value for name, value in upstream.headers.items()}
            kept = {name: value for name, value in headers.items() if name.startswith(_PASSED_ON)}
            await self._respond(upstream.status, upstream.body, kept)
        else:
            headers = _FAILURE_HEADERS.get(failure.status, {})
            await self._respond(failure.status, _encode(failure.to_json()), headers)

    async def _respond(self, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        headers = {"content-type": "application/json", **headers, "x-request-id": self.id}
        self._answered = True
        request = self._request
        await Response(body, status, headers)(request.scope, request.receive, self._send)

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        if not self._answered:  # a finished response also reads as a disconnect
            raise ClientDisconnect


def _encode(body: Any) -> bytes:
    # ASCII, since some clients split events at U+2028 and a lone surrogate has no UTF-8.
    return json.dumps(body, separators=(",", ":")).encode()
