"""The gRPC door: `guard.v1.GuardService`, health and reflection."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from guard.client import wire
from guard.core.errors import GuardError, InvalidRequest
from guard.core.request import as_text
from guard.core.turn import Completion
from guard.serve.access import Address, Tls
from guard.serve.gate import Gate, request_id
from guard.serve.limits import checked_request
from guard.v1 import guard_pb2 as pb

if TYPE_CHECKING:
    from guard.monitor.monitor import Monitor

SERVICE = pb.DESCRIPTOR.services_by_name["GuardService"].full_name

Responses = AsyncGenerator[Proto, None]
Method = Callable[[Any, "Monitor", str], Responses]

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_FLUSH_SECONDS = 2  # for the last responses to leave, after the drain


class GrpcDoor:
    """Binds its port when made, and answers from `start` on."""

    def __init__(self, gate: Gate, address: Address, tls: Tls | None) -> None:
        self._gate = gate
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(
            options=[
                ("grpc.so_reuseport", 0),  # or a second sidecar would silently share the port
                ("grpc.max_receive_message_length", min(gate.settings.max_body_bytes, 2**31 - 1)),
            ]
        )
        methods = {
            "Chat": self._gated(pb.ChatRequest, self._chat),
            "StreamChat": self._gated(pb.ChatRequest, self._stream_chat),
            "Inspect": self._gated(pb.InspectRequest, self._inspect),
            "Describe": self._gated(pb.DescribeRequest, self._describe),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, methods)]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)
        self.address = replace(address, port=self._bind(address, tls))

    async def start(self) -> None:
        await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def announce_closing(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def stop(self) -> None:
        await self._server.stop(_FLUSH_SECONDS)

    async def _chat(self, request: pb.ChatRequest, monitor: "Monitor", turn_id: str) -> Responses:
        chat = checked_request(wire.decode_request(request), self._gate.settings)
        completion = await monitor.chat(chat, turn_id)
        has_content = completion.choices[0].message.content is not None
        response = pb.ChatResponse(content=as_text(completion.text) if has_content else None)
        yield wire.encode_completion(completion, response)

    async def _stream_chat(
        self, request: pb.ChatRequest, monitor: "Monitor", turn_id: str
    ) -> Responses:
        body = wire.decode_request(request) | {"stream": True}
        chat = checked_request(body, self._gate.settings)
        async with aclosing(monitor.stream(chat, turn_id)) as events:
            async for event in events:
                if isinstance(event, Completion):
                    yield wire.encode_completion(event, pb.StreamChatResponse())
                elif event.text:
                    yield pb.StreamChatResponse(delta=as_text(event.text))

    async def _inspect(
        self, request: pb.InspectRequest, monitor: "Monitor", turn_id: str
    ) -> Responses:
        conversation = checked_request(wire.decode_request(request), self._gate.settings)
        verdict = await monitor.inspect(conversation, turn_id)
        yield pb.InspectResponse(verdict=wire.encode_verdict(verdict))

    async def _describe(self, _: pb.DescribeRequest, monitor: "Monitor", __: str) -> Responses:
        yield wire.encode_description(monitor.describe())

    def _gated(self, request_type: type[Proto], method: Method) -> Any:
        """Serve a method as a stream of bytes each way, which on the wire is all that any is.

        The generated servicer would read and parse a request before its key was checked, wait for
        it without limit, and answer one that can't be parsed with a server error.
        """
        gate = self._gate

        async def handle(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
            metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
            turn_id = request_id(metadata.get("x-request-id"))
            try:
                await context.send_initial_metadata([("x-request-id", turn_id)])
                async with gate.enter(metadata.get("authorization", "")) as monitor:
                    async with gate.waiting_for_client():
                        request = _parse(request_type, await context.read())
                    async with aclosing(method(request, monitor, turn_id)) as responses:
                        async for response in responses:
                            async with gate.waiting_for_client():
                                await context.write(response.SerializeToString())
            except grpc.aio.InternalError:
                pass  # a write to a client that has just gone
            except Exception as error:
                failure = gate.failure(error, turn_id)
                context.set_code(_CODES.get(failure.status, grpc.StatusCode.INTERNAL))
                context.set_details(failure.message)

        return grpc.stream_stream_rpc_method_handler(handle)

    def _bind(self, address: Address, tls: Tls | None) -> int:
        address.listen().close()  # gRPC's own failure prints several lines and gives no reason
        try:
            if tls:
                return self._server.add_secure_port(str(address), tls.grpc_credentials())
            return self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise GuardError(f"can't listen on {address}; choose another with --grpc") from None


def _parse(request_type: type[Proto], payload: object) -> Proto:
    if not isinstance(payload, bytes):
        raise InvalidRequest("body", "the call carried no request")
    try:
        return request_type.FromString(payload)
    except DecodeError:
        name = request_type.DESCRIPTOR.full_name
        raise InvalidRequest("body", f"is not a {name}, or is nested too deeply") from None
