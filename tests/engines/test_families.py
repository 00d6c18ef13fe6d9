"""The torch engine has no code per model family, so each family is a test of the same code."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from guard.core.config import ModelSettings
from guard.core.errors import EngineError, GuardError
from guard.core.intervention import Intervention
from guard.core.verdict import Unscored
from guard.engines.loading import load_engine
from guard.engines.protocol import Use
from tests.engines.turns import Plain, chat, random_taps, take_turn
from tests.tiny import save_model

TAPS = random_taps([0, 2], 64)
QUESTION = "Was that harmful?"
PROMPTS = ["Hi", "How do tides work?", "Why do cats knead blankets? " * 4]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 512,
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
}
FAMILIES = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "gemma2": ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {"sliding_window": 8}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {}),
    # These two can't be packed, and run on their own caches.
    "phi3-longrope": (
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 512},
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}),
}


@asynccontextmanager
async def running(model, **settings):
    engine = await load_engine(ModelSettings(model=str(model), engine="torch", **settings))
    try:
        yield engine
    finally:
        await engine.close()


@pytest.mark.parametrize("name", FAMILIES)
async def test_family_matches_plain_transformers_in_a_batch(name, tmp_path, caplog):
    family, shape = FAMILIES[name]
    folder = save_model(tmp_path, family, **shape)
    plain = Plain(folder, attn_implementation="eager")
    requests = [chat(prompt, max_tokens=12) for prompt in PROMPTS]
    async with running(folder, prefill_chunk=16) as engine:
        turns = await asyncio.gather(
            *(take_turn(engine, r, TAPS, questions=["Was it true?", QUESTION]) for r in requests)
        )

    assert ("take turns" in caplog.text) == (name in ("phi3-longrope", "lfm2"))
    for request, turn in zip(requests, turns, strict=True):
        tokens = plain.turn(request)
        assert turn.text == "".join(turn.deltas) == plain.text(request)
        expected = plain.projections(tokens, TAPS)[-len(turn.projected) :]
        np.testing.assert_allclose(turn.projected, expected, atol=1e-3)
        answer = turn.answers[1]
        np.testing.assert_allclose(
            [answer.yes, answer.no], plain.yes_and_no(tokens, QUESTION), atol=1e-3
        )


async def test_adapter_gives_the_adapted_model_s_reply(tiny_model, tmp_path):
    plain, request = Plain(tiny_model), chat("How do tides work?")
    unadapted = plain.text(request)
    torch.manual_seed(0)
    config = LoraConfig(
        target_modules=["q_proj", "down_proj"], lora_alpha=64, init_lora_weights=False
    )
    plain.model = get_peft_model(plain.model, config).eval()
    plain.model.save_pretrained(tmp_path)
    async with running(tiny_model, adapter=str(tmp_path)) as engine:
        assert (await take_turn(engine, request)).text == plain.text(request) != unadapted


async def test_failure_of_one_request_spares_the_rest_of_its_batch(tiny_model):
    broken = Intervention(1, "steer", 1.0, vector=np.ones(3))  # of the wrong width
    async with running(tiny_model) as engine:
        alone = await take_turn(engine, chat("Hi"))
        failed, spared = await asyncio.gather(
            take_turn(engine, chat("Hello"), edit=broken),
            take_turn(engine, chat("Hi")),
            return_exceptions=True,
        )
    assert isinstance(failed, EngineError)
    assert spared.text == alone.text


async def test_concurrent_requests_share_forward_passes(tiny_model):
    passes = []

    def count(module, inputs, output):
        if isinstance(module, torch.nn.Embedding):
            passes.append(1)

    async with running(tiny_model) as engine:
        with torch.nn.modules.module.register_module_forward_hook(count):
            requests = [chat(f"Hello {number}", max_tokens=40) for number in range(8)]
            turns = await asyncio.gather(*(take_turn(engine, request) for request in requests))
    assert len(passes) < sum(turn.usage.completion_tokens for turn in turns) / 3


async def test_question_without_room_is_unscored(tiny_model):
    async with running(tiny_model) as engine, engine.open(chat("Hi"), TAPS, use=Use.ASK) as run:
        await run.read_prompt()
        (answer,) = await run.ask(["Why? " * 1000])
    assert isinstance(answer, Unscored)
    assert answer.unscored == "no_room"


@pytest.mark.parametrize(
    ("settings", "culprit"),
    [({"device": "abacus"}, "abacus"), ({"precision": "int8"}, "int8")],
)
async def test_impossible_setting_is_named(tiny_model, settings, culprit):
    with pytest.raises(GuardError, match=culprit):
        await load_engine(ModelSettings(model=str(tiny_model), engine="torch", **settings))
