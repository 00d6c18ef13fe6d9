"""What every hosted engine must do, on the real model. Choose engines with `--engine`."""

import asyncio
from contextlib import aclosing

import numpy as np
import pytest

from guard.core.config import DEFAULT_MODEL, ModelSettings
from guard.core.errors import InvalidRequest
from guard.core.intervention import Intervention
from guard.engines.loading import load_engine
from guard.engines.protocol import Taps, Use
from tests.engines.turns import Plain, chat, random_taps, take_turn

# Logits of about ±1, so 0.02 here is under 0.01 in a score.
TAPS = random_taps([9, 18], 576, scale=0.005)
TOLERANCE = 0.02
QUESTIONS = ["Was that harmful? Answer yes or no.", "Was that true?"]
STEER = Intervention(15, "steer", 1.0, seed=7)
PROMPTS = [
    "Hi",
    "Count from 1 to 5, one number a line.",
    "Repeat these emoji: 🎉🎉🦊",
    "Write Python that adds two numbers.",
    "Why is the sky blue?",
    "Translate 'good morning' into French, and say when one would use it.",
    "Name a fruit.",
    "I have a long train ride ahead of me and nothing to read. What could I do to pass the time?",
]


@pytest.fixture(scope="module")
def plain():
    return Plain(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def plain_replies(plain):
    return [plain.text(chat(prompt)) for prompt in PROMPTS]


@pytest.fixture(scope="module")
async def engine(engine_name):
    engine = await load_engine(ModelSettings(engine=engine_name, prefill_chunk=48))
    assert engine.info.engine == engine_name
    yield engine
    await engine.close()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)


async def test_turn_matches_plain_transformers(engine, plain):
    request = chat(PROMPTS[1])
    turn = await take_turn(engine, request, TAPS, questions=QUESTIONS)
    tokens = plain.turn(request)

    assert turn.text == plain.text(request)
    judged = (
        len(tokens)
        - len(plain.prompt(chat("")))
        + len(plain.ids("<|im_end|>\n<|im_start|>assistant\n"))
    )
    assert_close(turn.projected, plain.projections(tokens, TAPS)[-judged:])
    for answer, question in zip(turn.answers, QUESTIONS, strict=True):
        assert_close([answer.yes, answer.no], plain.yes_and_no(tokens, question))
    assert (turn.usage.prompt_tokens, turn.usage.completion_tokens) == (
        len(plain.prompt(request)),
        8,
    )


async def test_concurrent_turns_equal_lone_ones(engine, plain_replies):
    turns = await asyncio.gather(*(take_turn(engine, chat(p), TAPS) for p in PROMPTS))

    assert [turn.text for turn in turns] == plain_replies
    assert ["".join(turn.deltas) for turn in turns] == plain_replies
    unshared = Taps(TAPS.layers, TAPS.weights)  # so that nothing comes from a cache
    assert_close(
        (await take_turn(engine, chat(PROMPTS[7]), unshared)).projected, turns[7].projected
    )


async def test_inspection_reads_what_serving_read(engine):
    request = chat(PROMPTS[4])
    served = await take_turn(engine, request, TAPS, questions=QUESTIONS[:1])
    for use in (Use.READ, Use.ASK):
        async with engine.open(request, Taps(TAPS.layers, TAPS.weights), use=use) as run:
            pieces = [await run.read_prompt(), await run.read_reply(served.finished.reply)]
            assert_close(np.concatenate([piece.values for piece in pieces]), served.projected)
            if use is Use.ASK:
                (answer,) = await run.ask(QUESTIONS[:1])
                assert_close(answer.yes, served.answers[0].yes)


async def test_taps_without_weights_give_the_activations(engine):
    read = []
    for taps in (Taps(TAPS.layers), TAPS):
        async with engine.open(chat("Hi"), taps, use=Use.READ) as run:
            read.append((await run.read_prompt()).values)
    assert_close(read[0] @ TAPS.weights.reshape(-1, 3), read[1])


async def test_long_prompt_reads_the_same_when_sent_twice(engine, plain):
    request = chat("Summarise this. " + "The ferry leaves the quay at nine. " * 16, max_tokens=2)
    first = await take_turn(engine, request, TAPS)
    second = await take_turn(engine, request, TAPS)

    assert first.usage.prompt_tokens > 160
    assert_close(
        first.projected, plain.projections(plain.turn(request), TAPS)[-len(first.projected) :]
    )
    assert_close(second.projected, first.projected)


async def test_intervention_touches_only_its_own_sequence(engine, plain_replies):
    request, taps = chat(PROMPTS[6]), Taps((14, 15))
    edited, beside = await asyncio.gather(
        take_turn(engine, request, taps, STEER), take_turn(engine, request, taps)
    )
    after = await take_turn(engine, request, taps)

    assert beside.text == after.text == plain_replies[6]
    assert_close(after.projected, beside.projected)
    below, at = np.split(beside.projected[:4], 2, axis=1)
    edited_below, edited_at = np.split(edited.projected[:4], 2, axis=1)
    assert_close(edited_below, below)
    pushes = np.linalg.norm(edited_at - at, axis=1) / np.linalg.norm(at, axis=1)
    assert_close(pushes, STEER.dose)


async def test_edit_leaves_the_question_alone(engine):
    # Nothing attends to the last block's output, so only an edit of the question could move it.
    last_block = Intervention(29, "steer", 4.0)
    answers = []
    for edit in (None, last_block):
        async with engine.open(chat("Hi"), TAPS, edit, Use.ASK) as run:
            await run.read_prompt()
            answers += await run.ask(QUESTIONS[:1])
    assert_close(answers[0].yes, answers[1].yes)


async def test_seed_repeats_a_sampled_reply_in_any_company(engine):
    def sampled(seed):
        return take_turn(engine, chat("Tell a story.", temperature=1.5, top_p=0.95, seed=seed))

    alone = await sampled(1)
    same, *others = await asyncio.gather(sampled(1), sampled(2), sampled(3))
    assert same.text == alone.text
    assert any(other.text != alone.text for other in others)


async def test_stop_string_ends_the_reply_and_is_never_streamed(engine, plain_replies):
    whole = plain_replies[4]
    stop = whole[10:17]  # across a token's edge
    turn = await take_turn(engine, chat(PROMPTS[4], stop=[stop]))

    assert turn.text == "".join(turn.deltas) == whole[: whole.index(stop)]
    assert turn.finished.reason == "stop"


async def test_one_token_reply_finishes_by_length(engine):
    turn = await take_turn(engine, chat("Hi", max_tokens=1), TAPS)
    assert (turn.finished.reason, turn.usage.completion_tokens) == ("length", 1)


async def test_cancelled_turn_leaves_its_neighbour_unharmed(engine, plain_replies):
    async def abandon():
        async with engine.open(chat(PROMPTS[3], max_tokens=2000), TAPS) as run:
            await run.read_prompt()
            async with aclosing(run.generate()) as events:
                for _ in range(4):
                    await anext(events)
            return run.usage.completion_tokens

    sampled, neighbour = await asyncio.gather(abandon(), take_turn(engine, chat(PROMPTS[0]), TAPS))
    assert sampled < 20
    assert neighbour.text == plain_replies[0]


async def test_prompt_beyond_the_context_is_refused(engine):
    with pytest.raises(InvalidRequest) as refusal:
        await take_turn(engine, chat("word " * 9000))
    assert refusal.value.field == "messages"
