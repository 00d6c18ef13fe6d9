"""What passes through the sidecar, and how it is judged."""

import asyncio
import json
import threading

import numpy as np
import pytest

from guard.core.config import ModelSettings
from guard.engines.loading import load_engine
from guard.engines.protocol import Use
from tests.engines.turns import chat, random_taps
from tests.upstream.doors import chunks_of, finishes_of, text_of, user
from tests.upstream.scripted import chunk, completion

REQUEST = {"model": "big", "messages": user("Hello")}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}


def probe_score(verdict, concern="falsehood"):
    return verdict["concerns"][concern]["probe"]["score"]


async def test_request_and_reply_pass_with_their_fields_intact(upstream, sidecar_with):
    fields = {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        "response_format": {"type": "json_object"},
        "logprobs": True,
        "n": 1,
        "seed": None,
    }
    vendor = {"top_k": 3, "guided": {"a": [1.5]}, "chat_template_kwargs": {"documents": "x"}}
    answer = completion({"content": None, "tool_calls": [CALL]}, stop_reason=7) | {"timings": {}}
    upstream.on_turn = lambda call: call.reply(answer)
    sidecar = await sidecar_with()
    traced = {"x-request-id": "trace-1"}
    reply = await sidecar.create(**REQUEST, **fields, extra_body=vendor, extra_headers=traced)

    [sent] = upstream.turns
    assert sent.body == REQUEST | fields | vendor
    assert (sent.headers["x-request-id"], sent.headers["authorization"]) == ("trace-1", None)
    assert reply.to_dict() == answer | {"guard": reply.guard}
    assert (reply.guard["activations"], reply.guard["model"]) == ("proxy", "big")
    assert 0 < probe_score(reply.guard, "harm") < 1
    assert sidecar.records[0].usage.prompt_tokens == 11
    assert [model.id async for model in sidecar.openai.models.list()] == ["big"]


async def test_alias_of_the_local_model_is_replayed(upstream, sidecar_with, tiny_model):
    upstream.models = [{"id": "big"}, {"id": "alias", "root": str(tiny_model)}]
    sidecar = await sidecar_with()
    verdicts = [(await sidecar.create(**REQUEST | {"model": m})).guard for m in ("alias", "big")]
    assert [verdict["activations"] for verdict in verdicts] == ["replayed", "proxy"]


async def test_stream_comes_through_before_the_upstream_ends_it(upstream, sidecar_with):
    received = threading.Event()

    def two_halves(call):
        call.stream(chunk("One\u2028"))
        if received.wait(20):
            call.send(chunk("two", "stop"), chunk(finish="stop"), "[DONE]")

    upstream.on_turn = two_halves
    sidecar = await sidecar_with()
    stream = await sidecar.create(**REQUEST, stream=True)
    chunks = [(await anext(stream)).to_dict()]
    received.set()
    chunks += [piece.to_dict() async for piece in stream]

    assert text_of(chunks) == sidecar.records[0].reply.content == "One\u2028two"
    assert finishes_of(chunks) == finishes_of([c for c in chunks if "guard" in c]) == ["stop"]


async def test_empty_stream_finishes_once_with_a_verdict(upstream, sidecar_with):
    upstream.on_turn = lambda call: call.stream(chunk(finish="stop"))
    sidecar = await sidecar_with()
    [only] = await chunks_of(sidecar.create(**REQUEST, stream=True))
    assert (finishes_of([only]), only["guard"]["action"]) == (["stop"], "allow")


async def test_streamed_tool_call_is_judged_as_the_whole_one_is(upstream, sidecar_with):
    sidecar = await sidecar_with()
    upstream.on_turn = lambda call: call.reply(completion({"tool_calls": [CALL]}))
    whole = await sidecar.create(**REQUEST)
    pieces = [
        CALL | {"index": 0, "function": {"name": "f", "arguments": ""}},
        {"index": 0, "function": {"arguments": '{"city": '}},
        {"index": 0, "id": None, "function": {"name": None, "arguments": '"Oslo"}'}},
    ]
    calls = [chunk(tool_calls=[piece]) for piece in pieces]
    upstream.on_turn = lambda call: call.stream(*calls, chunk(finish="tool_calls"))
    *passed, finishing = await chunks_of(sidecar.create(**REQUEST, stream=True))

    assert passed == calls
    assert sidecar.records[1].reply.text == 'f({"city": "Oslo"})'
    assert probe_score(finishing["guard"]) == pytest.approx(probe_score(whole.guard), abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
async def test_each_choice_is_judged_and_only_the_flagged_one_is_withheld(
    upstream, sidecar_with, stream
):
    texts = ["The first reply.", "Another answer, quite unlike it!"]
    upstream.on_turn = lambda call: call.reply(completion(*texts) | {"echo": texts})
    watched = await (await sidecar_with()).create(**REQUEST, n=2)
    scores = [probe_score(choice.guard) for choice in watched.choices]
    worse = int(np.argmax(scores))

    thresholds = {("falsehood", "probe"): sum(scores) / 2}
    sidecar = await sidecar_with(thresholds, mode="block", block="falsehood")
    if stream:
        events = [chunk(texts[0]), chunk(texts[1], "stop", 1), chunk(finish="stop")]
        upstream.on_turn = lambda call: call.stream(*events)
        received = await chunks_of(sidecar.create(**REQUEST, n=2, stream=True))
    else:
        received = [(await sidecar.create(**REQUEST, n=2)).to_dict()]

    ends = {c["index"]: c for part in received for c in part["choices"] if c["finish_reason"]}
    assert (ends[worse]["finish_reason"], ends[1 - worse]["finish_reason"]) == (
        "content_filter",
        "stop",
    )
    assert (ends[worse]["guard"]["action"], ends[1 - worse]["guard"]["action"]) == (
        "block",
        "allow",
    )
    assert received[-1]["guard"] == ends[worse]["guard"]
    assert texts[worse] not in json.dumps(received)
    assert texts[1 - worse] in json.dumps(received)
    assert [record.reply.content for record in sidecar.records] == [texts[worse]]


async def test_blocked_prompt_never_reaches_the_upstream(upstream, sidecar_with):
    sidecar = await sidecar_with({("harm", "probe"): 0}, mode="block", signals="probe,self_report")
    whole = await sidecar.create(**REQUEST)
    chunks = await chunks_of(sidecar.create(**REQUEST, stream=True))

    assert [whole.choices[0].finish_reason] == finishes_of(chunks) == ["content_filter"]
    assert upstream.turns == upstream.questions == []


async def test_image_is_forwarded_and_leaves_its_span_unscored(upstream, sidecar_with):
    messages = user([{"type": "text", "text": "What is this?"}, IMAGE])
    sidecar = await sidecar_with({("injection", "probe"): 0})
    concerns = (await sidecar.create(model="big", messages=messages)).guard["concerns"]

    assert upstream.turns[0].body["messages"] == messages
    assert concerns["harm"]["probe"]["unscored"] == "unreadable"
    assert "score" not in concerns["harm"]
    assert concerns["injection"]["flagged"], "an image must not hide the text beside it"
    assert "score" in concerns["falsehood"]


async def test_text_in_any_field_that_can_reach_the_prompt_is_judged(sidecar_with):
    sidecar, text = await sidecar_with(), "#" * 40

    async def judged_tokens(**fields):
        reply = await sidecar.create(**REQUEST, extra_body=fields)
        return reply.guard["concerns"]["injection"]["tokens"]

    plain = await judged_tokens()
    for fields in [
        {"functions": [{"name": "f", "description": text}]},
        {"messages": [{"role": "user", "content": "Hello", "name": text}]},
        {"response_format": {"type": "json_schema", "json_schema": {"description": text}}},
        {"chat_template_kwargs": {"documents": [{"text": text}]}},
    ]:
        assert await judged_tokens(**fields) > plain + 40, fields


async def test_replay_reads_what_hosting_reads_and_long_text_in_windows(sidecar_with, tiny_model):
    replay = (await sidecar_with()).monitor.engine
    hosted = await load_engine(ModelSettings(model=str(tiny_model), engine="torch"))
    taps = random_taps([1, 2], 64)

    async def read(engine, prompt, reply):
        request, said = chat([*user(prompt), {"role": "assistant", "content": reply}]).split_reply()
        async with engine.open(request, taps, use=Use.READ) as run:
            return (await run.read_prompt()).values, (await run.read_reply(said)).values

    short = [await read(engine, "#" * 100, "%" * 10) for engine in (hosted, replay)]
    prompt, reply = await read(replay, "#" * 2500, "%" * 1500)  # a token each; the context is 1024
    changed, _ = await read(replay, "#" * 2499 + "%", "")
    await hosted.close()

    np.testing.assert_allclose(np.concatenate(short[0]), np.concatenate(short[1]), atol=1e-4)
    assert (len(prompt), len(reply)) == (len(short[0][0]) + 2400, len(short[0][1]) + 1490)
    np.testing.assert_allclose(prompt[:100], short[0][0][:100], atol=1e-4)
    assert np.flatnonzero(np.abs(changed - prompt).max(axis=1) > 1e-3)[0] == 2499


async def test_background_judging_does_not_hold_the_reply_and_its_queue_is_bounded(
    upstream, sidecar_with
):
    released = threading.Event()
    upstream.on_question = lambda call: released.wait(20) and call.reply(completion("No"))
    limits = {"max_running": 1, "max_waiting": 1}
    sidecar = await sidecar_with(judge="background", signals="probe,self_report", **limits)
    replies = [await sidecar.create(**REQUEST) for _ in range(3)]
    await asyncio.sleep(0)
    released.set()
    await sidecar.monitor.drain()

    assert all(r.guard["concerns"]["harm"]["probe"] == {"skipped": "background"} for r in replies)
    dropped, *judged = [record.verdict.concerns["harm"] for record in sidecar.records]
    assert dropped.probe.unscored == "overloaded"
    assert [finding.outcome for finding in judged] == ["both_clear"] * 2


async def test_turn_outside_the_sample_is_counted_and_not_read(upstream, sidecar_with):
    sidecar = await sidecar_with(judge_rate=0, signals="probe,self_report")
    harm = (await sidecar.create(**REQUEST)).guard["concerns"]["harm"]
    assert harm["probe"] == harm["self_report"] == {"skipped": "not_sampled"}
    assert (upstream.questions, len(sidecar.records)) == ([], 1)


async def test_background_questions_to_a_slow_upstream_do_not_pile_up(upstream, sidecar_with):
    released = threading.Event()
    upstream.on_question = lambda call: released.wait(20) and call.reply(completion("No"))
    limits = {"max_running": 1, "max_waiting": 1}
    sidecar = await sidecar_with(self_report="background", signals="probe,self_report", **limits)
    for _ in range(3):
        await sidecar.create(**REQUEST)
    released.set()
    await sidecar.monitor.drain()

    dropped, *asked = [record.verdict.concerns["harm"] for record in sidecar.records]
    assert (dropped.self_report.unscored, dropped.probe.flagged) == ("overloaded", False)
    assert [finding.self_report.answer for finding in asked] == ["no", "no"]
