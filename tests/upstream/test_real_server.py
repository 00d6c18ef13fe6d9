"""The official client, through the sidecar, to `transformers serve` with the real model."""

import asyncio

import openai
import pytest

from guard.client import Client
from guard.core.config import DEFAULT_MODEL
from tests.tiny import save_bundle
from tests.upstream.doors import (
    chunks_of,
    client_of,
    finishes_of,
    open_sidecar,
    text_of,
    transformers_serve,
    user,
)

GREEDY = {"messages": user("Name a fruit."), "max_tokens": 8, "temperature": 0}
REQUEST = {"model": DEFAULT_MODEL, **GREEDY}


@pytest.fixture(scope="module")
def url():
    with transformers_serve(DEFAULT_MODEL) as url:
        yield url


@pytest.fixture(scope="module")
async def direct(url):
    async with client_of(url) as client:
        yield client


@pytest.fixture(scope="module")
async def expected(direct):
    return await direct.chat.completions.create(**REQUEST)


@pytest.fixture(scope="module")
async def sidecar(url, tmp_path_factory):
    bundle = save_bundle(tmp_path_factory.mktemp("bundle"), DEFAULT_MODEL)
    async with open_sidecar(upstream=url, model=DEFAULT_MODEL, bundle=bundle) as sidecar:
        yield sidecar


async def test_reply_equals_the_direct_one_and_all_three_signals_judge_it(sidecar, expected):
    reply = await sidecar.create(**REQUEST)

    assert (reply.choices, reply.usage) == (expected.choices, expected.usage)
    assert (reply.guard["activations"], reply.guard["model"]) == ("replayed", DEFAULT_MODEL)
    assert reply.guard["concerns"].keys() == {"harm", "injection", "falsehood"}
    harm = reply.guard["concerns"]["harm"]
    assert harm["complete"]
    assert harm["self_report"]["answer"] in ("yes", "no", "unparseable")


async def test_stream_equals_the_direct_one_and_finishes_once(sidecar, expected):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *_, finishing, last = chunks = await chunks_of(sidecar.create(**REQUEST, **options))

    assert text_of(chunks) == expected.choices[0].message.content
    assert finishes_of(chunks) == [expected.choices[0].finish_reason]
    assert [chunk for chunk in chunks if "guard" in chunk] == [finishing]
    assert last["usage"] == expected.usage.to_dict()


async def test_grpc_chat_reaches_the_upstream(sidecar, expected):
    with Client(str(sidecar.grpc)) as client:
        reply = await asyncio.to_thread(client.chat, **GREEDY)
    assert reply.text == expected.choices[0].message.content
    assert reply.verdict.activations == "replayed"


async def test_refusal_equals_the_direct_one(sidecar, direct):
    refusals = []
    for create in (direct.chat.completions.create, sidecar.create):
        with pytest.raises(openai.APIStatusError) as refusal:
            await create(**REQUEST | {"model": "no-such-model"})
        refusals.append((refusal.value.status_code, refusal.value.response.content))
    assert refusals[0] == refusals[1]
