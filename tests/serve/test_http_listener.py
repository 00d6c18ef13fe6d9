import asyncio
import socket

from starlette.responses import Response

from guard.serve import http_listener as listening
from guard.serve.access import Address

LOOPBACK = Address.parse("--http", "127.0.0.1:0")
REFUSE_UNREAD = Response(b"go away", 503, {"connection": "close"})


def headers(length):
    return b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % length


def refused_connection(address, length):
    """A connection whose refusal has begun to arrive before any of the body was sent."""
    connection = socket.create_connection((address.host, address.port), timeout=30)
    connection.sendall(headers(length))
    assert connection.recv(12) == b"HTTP/1.1 503"
    return connection


async def test_a_client_that_is_still_sending_gets_its_whole_refusal(monkeypatch):
    monkeypatch.setattr(listening, "_LINGER_SECONDS", 30)
    body = b"x" * 2**24  # more than the sockets' buffers hold

    def send_then_read(address):
        with refused_connection(address, len(body)) as connection:
            connection.sendall(body)
            return connection.makefile("rb").read()

    async with listening.http_listener(REFUSE_UNREAD, LOOPBACK, 30) as address:
        assert (await asyncio.to_thread(send_then_read, address)).endswith(b"\r\n\r\ngo away")


async def test_a_refused_client_that_never_sends_its_body_is_not_waited_for():
    def only_read(address):
        with refused_connection(address, 100) as connection:
            return connection.makefile("rb").read()

    async with listening.http_listener(REFUSE_UNREAD, LOOPBACK, 600) as address:
        assert (await asyncio.to_thread(only_read, address)).endswith(b"\r\n\r\ngo away")


async def test_small_writes_are_not_held_back(monkeypatch):
    unbuffered = asyncio.get_running_loop().create_future()
    connection_made = listening._ImpatientProtocol.connection_made

    def watched(protocol, transport):
        connection_made(protocol, transport)
        accepted = transport.get_extra_info("socket")
        unbuffered.set_result(accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))

    monkeypatch.setattr(listening._ImpatientProtocol, "connection_made", watched)
    async with listening.http_listener(REFUSE_UNREAD, LOOPBACK, 30) as address:
        with socket.create_connection((address.host, address.port)):
            assert await unbuffered
