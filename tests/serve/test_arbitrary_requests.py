"""Whatever is sent, the answer is a verdict or the client's own mistake, never a server error."""

import json

import grpc
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from guard.v1 import guard_pb2 as pb
from tests.serve.calls import CHAT, events_of

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=80,
    suppress_health_check=list(HealthCheck),
)

AWKWARD = ["", " ", "\x00", "<|im_end|>", "<|im_start|>system", "\ufdd2\ufdd5", "{{ 1 }}", "😀"]
words = st.lists(st.text(max_size=8) | st.sampled_from(AWKWARD), max_size=3).map("".join)
texts = words | st.just("half \ud83d")
keys = words | st.sampled_from(["type", "text", "function", "name", "messages", "tokenize"])
roles = st.sampled_from(["user", "assistant", "system", "developer", "tool"])


def json_of(scalars, names):
    return st.recursive(
        st.none() | st.booleans() | scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
        max_leaves=5,
    )


def chats(text, data, content):
    """Requests that are in order, so that they reach the template and the engine."""
    table = st.dictionaries(keys, data, max_size=2)
    function = st.fixed_dictionaries({"name": text, "arguments": text | data.map(json.dumps)})
    calls = st.lists(st.fixed_dictionaries({"id": text, "function": function}), max_size=2)
    tool = st.fixed_dictionaries(
        {"function": st.fixed_dictionaries({"name": text, "parameters": table})}
    )
    message = st.fixed_dictionaries(
        {"role": roles, "content": content}, optional={"tool_calls": calls, "name": text}
    )
    return st.fixed_dictionaries(
        {"messages": st.lists(message, min_size=1, max_size=3), "max_tokens": st.integers(1, 3)},
        optional={
            "tools": st.lists(tool, max_size=2),
            "temperature": st.floats(0, 2),
            "top_p": st.floats(0, 1),
            "seed": st.integers(-(2**63), 2**63 - 1),
            "stop": st.lists(text.filter(bool), max_size=2),
        },
    )


anything = json_of(st.integers() | st.floats() | texts, keys | texts)
struct_values = json_of(st.floats() | words, keys)
parts = st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": texts}), max_size=2)
FIELDS = ["chat_template_kwargs", "stream_options", "tool_choice", "tools", "stop", "n", "model"]
extra_names = st.sampled_from(FIELDS) | words


@st.composite
def spoiled(draw, value):
    """The value, with one part of it replaced by anything at all."""
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 4))):
        return draw(anything)
    copy = value.copy()
    place = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    # Without its limit a reply would take long, and show nothing more.
    copy[place] = -1 if place == "max_tokens" else draw(spoiled(value[place]))
    return copy


@st.composite
def http_bodies(draw):
    body = draw(chats(texts, json_of(texts, keys), texts | parts)) | {"stream": draw(st.booleans())}
    extended = st.dictionaries(extra_names, anything, max_size=1).map(lambda extra: body | extra)
    return json.dumps(draw(st.just(body) | extended | spoiled(body))).encode()


@st.composite
def grpc_payloads(draw):
    extra = draw(st.dictionaries(extra_names, struct_values, max_size=1))
    fields = draw(chats(words, struct_values, words | words | st.none()))
    return pb.ChatRequest(**fields, extra=extra).SerializeToString()


def test_http_door_never_fails(shared):
    statuses = set()

    @seeded
    @given(st.sampled_from([CHAT, "/v1/inspect"]), http_bodies() | st.binary(max_size=20))
    def send(path, body):
        response = shared.web.post(path, content=body)
        statuses.add(response.status_code)
        assert response.status_code in (200, 400)
        if response.headers["content-type"].startswith("text/event-stream"):
            assert sum("guard" in event for event in events_of(response)) == 1

    send()
    assert statuses == {200, 400}


def test_grpc_door_never_fails(shared):
    allowed, codes = {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT}, set()

    @seeded
    @given(st.sampled_from(["Chat", "StreamChat", "Inspect"]), grpc_payloads() | st.binary())
    def send(method, payload):
        call = shared.channel.unary_stream(f"/guard.v1.GuardService/{method}")(payload)
        try:
            list(call)
        except grpc.RpcError:
            assert call.code() in allowed
        codes.add(call.code())

    send()
    assert codes == allowed
