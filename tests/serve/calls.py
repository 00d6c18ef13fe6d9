"""Requests that many tests send."""

import json
import socket

import grpc
import pytest

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello there"}]


def chat_body(**fields):
    return {"model": "any", "messages": HELLO, "max_tokens": 8} | fields


def events_of(response):
    """A stream's JSON events. It must end with one [DONE]."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def rpc_error(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value


def connect(doors):
    """A bare connection to the HTTP door, for clients that misbehave."""
    host, port = doors.http.removeprefix("http://").split(":")
    return socket.create_connection((host, int(port)), timeout=30)


def raw_post(body):
    payload = json.dumps(body).encode()
    return b"POST %s HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%s" % (
        CHAT.encode(),
        len(payload),
        payload,
    )


def turns(doors, status):
    return doors.scrape().total("guard_turns_total", status=status)


def running(doors):
    return doors.scrape().total("guard_num_requests_running")
