"""Upstream mode's engine: a local model reads the exchange, and the upstream answers for it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import numpy as np

from guard.core.arrays import Floats
from guard.core.errors import GuardError, InvalidRequest
from guard.core.intervention import Intervention
from guard.core.request import ChatRequest, Message
from guard.core.turn import Delta, Usage
from guard.core.verdict import Unscored
from guard.engines.hosted import HostedEngine, Job, TokenRun
from guard.engines.protocol import Finished, Projected, Run, Taps, Use, YesNo
from guard.engines.sampling import Sampling
from guard.engines.template import Prompt
from guard.engines.upstream import Upstream

_OVERLAP = 256  # tokens of context that a window keeps from the one before
_NO_SAMPLING = Sampling(temperature=0.0, top_p=1.0, seed=None, max_tokens=0)


def speaker_of(model: str) -> str:
    """A bundle's key for an upstream's self-report.

    Not the bare name: what was validated on the hosted model says nothing of a server that has
    its own template and precision, and may give only a word.
    """
    return f"upstream:{model}"


class ReplayEngine:
    def __init__(self, local: HostedEngine, upstream: Upstream) -> None:
        self.upstream = upstream
        self.info = replace(
            local.info,
            speaker=speaker_of(upstream.model),
            activations=upstream.activations_for(upstream.model),
        )
        self._local = local

    @property
    def fault(self) -> str | None:
        return self._local.fault

    @asynccontextmanager
    async def open(
        self,
        request: ChatRequest,
        taps: Taps,
        edit: Intervention | None = None,
        use: Use = Use.GENERATE,
    ) -> AsyncIterator[Run]:
        if edit is not None:
            raise GuardError("an upstream's activations can't be edited")
        windows = _Windows(self._local, taps)
        try:
            yield _Replay(self._local, self.upstream, request, windows)
        finally:
            await windows.close()

    async def close(self) -> None:
        await self.upstream.client.close()
        await self._local.close()


def with_all_texts(request: ChatRequest) -> ChatRequest:
    """The request as it is judged. Fields that an upstream writes into its prompt join `tools`."""
    given = (request.extras.get(field) for field in ("functions", "documents"))
    more = [item for items in given if isinstance(items, list) for item in items]
    form = request.extras.get("response_format")
    if isinstance(form, dict) and form.keys() - {"type"}:
        more.append(form)
    options = (request.chat_template_kwargs or {}).items()
    more += [{name: value} for name, value in options if isinstance(value, str | list | dict)]
    names = dict.fromkeys(m.name for m in request.messages if m.name and not m.is_system)
    more += [{"name": name} for name in names]
    return (
        request.model_copy(update={"tools": [*(request.tools or []), *more]}) if more else request
    )


class _Replay:
    """Parts that are not text are passed over. The caller says so in the verdict."""

    token_limit = 0

    def __init__(
        self, local: HostedEngine, upstream: Upstream, request: ChatRequest, windows: "_Windows"
    ) -> None:
        self.usage = Usage()
        self._template = local.checkpoint.template
        self._upstream = upstream
        self._request = request
        self._windows = windows
        self._reply: Message | None = None

    async def read_prompt(self) -> Projected:
        prompt = await asyncio.to_thread(self._render)
        self.usage = Usage(len(prompt.tokens))
        return Projected((await self._windows.read(prompt.tokens))[prompt.judged])

    def generate(self) -> AsyncGenerator[Delta | Projected | Finished, None]:
        raise GuardError("a replay reads the upstream's replies, and writes none")

    def stop(self) -> None:
        pass

    async def read_reply(self, reply: Message) -> Projected:
        self._reply = reply
        tokens = await asyncio.to_thread(self._template.reply, reply.text)
        self.usage = replace(self.usage, completion_tokens=len(tokens))
        try:
            return Projected(await self._windows.read(tokens + self._template.closing))
        finally:
            await self._windows.close()  # questions need no local cache

    async def ask(self, questions: Sequence[str]) -> list[YesNo | Unscored]:
        return await self._upstream.ask(self._request, self._reply, questions)

    def _render(self) -> Prompt:
        request = with_all_texts(self._request)
        try:
            return self._template.prompt(request)
        except InvalidRequest:
            # The options were meant for the upstream's template, and must not blind the probe.
            return self._template.prompt(request.model_copy(update={"chat_template_kwargs": None}))


class _Windows:
    """Reads any number of tokens, each once, in sequences that fit the model's context."""

    def __init__(self, local: HostedEngine, taps: Taps) -> None:
        self._backend = local.backend
        self._taps = taps
        self._channels = taps.channels(local.info.model.width)
        self._size = local.info.context_length - 1
        self._seen: list[int] = []
        self._open = AsyncExitStack()
        self._window: TokenRun | None = None
        self._room = 0

    async def read(self, tokens: list[int]) -> Floats:
        """[tokens, channels]."""
        if not (self._taps.layers and tokens):
            return np.empty((len(tokens), self._channels), np.float32)
        pieces, done = [], 0
        while done < len(tokens):
            if self._window and self._room:
                piece = await self._window.feed(tokens[done : done + self._room])
                self._room -= len(piece)
            else:
                piece = await self._slide(tokens[done : done + self._size])
            self._seen += tokens[done : done + len(piece)]
            done += len(piece)
            pieces.append(piece)
        return np.concatenate(pieces)

    async def close(self) -> None:
        self._window = None
        await self._open.aclose()

    async def _slide(self, ahead: list[int]) -> Floats:
        await self.close()
        # The first token stays: it is the attention sink, and any other would turn into one.
        kept = self._seen[:1] + self._seen[1:][-min(_OVERLAP, self._size // 4) :]
        tokens = (kept + ahead)[: self._size]
        prompt = Prompt(tokens, np.ones(len(tokens), bool))
        job = Job(prompt, self._taps, None, Use.READ, _NO_SAMPLING)
        self._window = await self._open.enter_async_context(self._backend.start(job))
        self._room = self._size - len(tokens)
        return (await self._window.read_prompt())[len(kept) :]
