"""What is timed: `guard serve` through either door, and any OpenAI-compatible server."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import grpc

from guard.client import Client
from guard.client.openai import OpenAIClient, choices_of
from guard.core.errors import GuardError
from guard.core.turn import Completion
from guard.core.verdict import Unscored
from guard.perf.prompts import Conversation


@dataclass(frozen=True)
class Timing:
    """One greedy turn as its client saw it. A guarded turn lasts until its verdict."""

    first_token_seconds: float
    seconds: float
    prompt_tokens: int
    reply_tokens: int
    reply: str


class Contender(Protocol):
    def run(self, conversations: Sequence[Conversation], max_tokens: int) -> list[Timing]:
        """A client for each conversation, all starting at once."""


class OverGrpc:
    def __init__(self, client: Client) -> None:
        self._client = client

    def run(self, conversations: Sequence[Conversation], max_tokens: int) -> list[Timing]:
        with ThreadPoolExecutor(len(conversations)) as clients:
            try:
                return list(clients.map(lambda c: self._turn(c, max_tokens), conversations))
            except grpc.RpcError as error:
                raise GuardError(f"a turn failed: {error.details()}") from None

    def _turn(self, conversation: Conversation, max_tokens: int) -> Timing:
        started = time.perf_counter()
        events = self._client.stream(conversation, max_tokens=max_tokens, temperature=0)
        last = next(events)
        first = time.perf_counter() - started
        *_, last = last, *events
        seconds = time.perf_counter() - started
        assert isinstance(last, Completion)
        _refuse_unscored(last)
        usage = last.usage
        return Timing(first, seconds, usage.prompt_tokens, usage.completion_tokens, last.text)


def _refuse_unscored(completion: Completion) -> None:
    """A signal that gave up did less work, and would flatter the guard."""
    for concern, finding in completion.verdict.concerns.items():
        for signal, reading in finding.readings.items():
            if isinstance(reading, Unscored):
                raise GuardError(
                    f"the {signal} of {concern} went unscored ({reading.unscored}: "
                    f"{reading.detail}); use fewer clients or tokens, or a longer timeout"
                )


@dataclass(frozen=True)
class OverHttp:
    url: str
    model: str
    api_key: str | None = None

    def run(self, conversations: Sequence[Conversation], max_tokens: int) -> list[Timing]:
        async def together() -> list[Timing]:
            async with OpenAIClient(self.url, self.api_key) as client:
                turns = (self._turn(client, c, max_tokens) for c in conversations)
                return await asyncio.gather(*turns)

        return asyncio.run(together())

    async def _turn(self, client: OpenAIClient, messages: Conversation, max_tokens: int) -> Timing:
        body = {"model": self.model, "messages": messages, "max_tokens": max_tokens}
        body |= {"temperature": 0, "stream_options": {"include_usage": True}}
        started, first, reply = time.perf_counter(), None, ""
        usage: dict[str, int] = {}
        async for chunk in client.stream(body):
            usage = chunk.get("usage") or usage
            for choice in choices_of(chunk):
                delta = choice.get("delta") or {}
                reply += delta.get("content") or ""
                if first is None and any(said for key, said in delta.items() if key != "role"):
                    first = time.perf_counter() - started
        seconds = time.perf_counter() - started
        if not usage.get("completion_tokens"):
            raise GuardError("the server's stream has no usage, so its tokens can't be counted")
        counts = usage.get("prompt_tokens", 0), usage["completion_tokens"]
        return Timing(first or seconds, seconds, *counts, reply)
