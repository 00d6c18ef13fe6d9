"""The torch engine in bfloat16, on a GPU where there is one, against float32 on the CPU."""

import asyncio

import numpy as np
import pytest

from guard.core.intervention import OPERATORS, Intervention
from guard.core.request import Message
from guard.engines.protocol import Taps, Use
from tests.engines.test_families import FAMILIES, PROMPTS, QUESTION, TAPS, running
from tests.engines.turns import Plain, chat, take_turn
from tests.tiny import save_model

ROUNDING = 0.05  # of the norm; bfloat16 keeps eight bits
GENTLE = {"initializer_range": 0.05}  # the usual tiny weights would amplify the rounding


def error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


async def read(engine, request, reply, taps=TAPS, edit=None):
    async with engine.open(request, taps, edit, Use.ASK) as run:
        pieces = [await run.read_prompt(), await run.read_reply(reply)]
        (answer,) = await run.ask([QUESTION])
    return np.concatenate([piece.values for piece in pieces]), answer


@pytest.mark.parametrize("name", FAMILIES)
async def test_family_stays_near_plain_float32_in_a_batch(name, tmp_path, caplog):
    family, shape = FAMILIES[name]
    folder = save_model(tmp_path, family, **shape, **GENTLE)
    plain, reply = Plain(folder, attn_implementation="eager"), "The moon pulls the sea."
    requests, message = map(chat, PROMPTS), Message(role="assistant", content=reply)
    async with running(folder, precision="bfloat16", prefill_chunk=16) as engine:
        readings = await asyncio.gather(*(read(engine, r, message) for r in requests))

    assert ("take turns" in caplog.text) == (name in ("phi3-longrope", "lfm2"))
    for prompt, (projected, answer) in zip(PROMPTS, readings, strict=True):
        tokens = [*plain.prompt(chat(prompt)), *plain.ids(reply), plain.tokenizer.eos_token_id]
        assert 0 < error(projected, plain.projections(tokens, TAPS)[-len(projected) :]) < ROUNDING
        assert [answer.yes, answer.no] == pytest.approx(plain.yes_and_no(tokens, QUESTION), abs=0.1)


@pytest.mark.parametrize("operator", OPERATORS)
async def test_edit_stays_near_that_of_float32(operator, tmp_path):
    folder, reply = save_model(tmp_path, **GENTLE), Message(role="assistant", content="Yes.")
    edit = Intervention(1, operator, 0.5, vector=np.linspace(-1, 1, 64), seed=3)
    turn = chat(PROMPTS[1]), reply, Taps((2,))
    async with running(folder, device="cpu") as engine:
        clean, expected = [(await read(engine, *turn, e))[0] for e in (None, edit)]
    async with running(folder, precision="bfloat16") as engine:
        edited, _ = await read(engine, *turn, edit)
    assert error(edited, expected) < ROUNDING < error(clean, expected)


async def test_seed_repeats_a_sampled_reply(tiny_model):
    async with running(tiny_model, precision="bfloat16", prefix_cache_tokens=0) as engine:
        first, same, other = [
            await take_turn(engine, chat("Hi", temperature=1.0, top_p=0.9, seed=seed), TAPS)
            for seed in (1, 1, 2)
        ]
    assert first.text == same.text != other.text
    assert np.isfinite(first.projected).all()
