"""The guarded turn in upstream mode: forward, pass the reply on, read it again, decide."""

import asyncio
import copy
import logging
import random
from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack, aclosing

from guard.client.openai import Json
from guard.core.config import ServeSettings
from guard.core.description import Description
from guard.core.errors import EngineError, GuardError, InvalidRequest, Overloaded
from guard.core.request import ChatRequest, Message, as_text
from guard.core.turn import Choice, Completion, Delta, Usage
from guard.core.verdict import SIGNALS, Action, Skipped, Unscored, Verdict, most_severe
from guard.engines.checkpoint import Checkpoint
from guard.engines.loading import load_engine
from guard.engines.protocol import Run, Use
from guard.engines.replay import ReplayEngine, speaker_of
from guard.engines.upstream import Upstream
from guard.monitor.admission import Admission
from guard.monitor.case import Case
from guard.monitor.hearing import Hearing
from guard.monitor.loading import load_panel
from guard.monitor.monitor import Monitor
from guard.monitor.panel import Panel
from guard.monitor.relay_hearing import RelayedHearing, TwinScorer
from guard.monitor.relay_reply import RelayedReply
from guard.signals.bundle import bundle_for
from guard.signals.scoring import Scorer

log = logging.getLogger(__name__)

Replies = Mapping[int, Message]  # by the choice's index
Verdicts = dict[int, Verdict]
Opened = tuple[Run, RelayedHearing]

_QUEUE_FULL = Unscored(unscored="overloaded", detail="the queue for judging is full")


class Relay(Monitor):
    def __init__(self, engine: ReplayEngine, panel: Panel, settings: ServeSettings) -> None:
        super().__init__(engine, panel)
        self._upstream = engine.upstream
        self._settings = settings
        self._backlog = Admission(settings.max_running, settings.max_waiting)

    async def models(self) -> Json:
        """The upstream's own answer to `GET /v1/models`."""
        return await self._upstream.client.models()

    async def stream(
        self, request: ChatRequest, turn_id: str | None = None
    ) -> AsyncGenerator[Delta | Completion, None]:
        async with self._docket.open(request, turn_id) as case, self.admission.slot():
            panel = self._panel_for(request)
            reply = RelayedReply(withhold=bool(panel.policy.blocking))
            opened = await self._hear(case, panel) if panel.policy.blocking else None
            if opened and await self._prompt_is_blocked(opened[1]):
                released, completion = [], self._turn_away(case, *opened)
            else:
                async with aclosing(self._forward(case, reply)) as deltas:
                    async for delta in deltas:
                        yield delta
                verdicts = await self._decide(case, panel, reply, opened)
                released = reply.release(verdicts)
                completion = reply.completion(verdicts, case.record.usage)
                if not request.stream and completion.text:
                    released = [Delta(completion.text)]
        for delta in released:
            yield delta
        yield completion

    def describe(self) -> Description:
        return super().describe().model_copy(update={"model": self._upstream.model})

    async def _forward(self, case: Case, reply: RelayedReply) -> AsyncGenerator[Delta, None]:
        """The turn's one call to the upstream. Nothing tries it again."""
        record, client = case.record, self._upstream.client
        body = record.request.to_json() | {"model": self._upstream.model_for(record.request)}
        traceable = record.id.isascii() and record.id.isprintable()
        headers = {"x-request-id": record.id.strip()} if traceable else {}
        if not record.request.stream:
            reply.take_body(await client.complete(body, headers))
            return
        async with aclosing(client.stream(body, headers)) as chunks:
            async for chunk in chunks:
                delta = reply.take_chunk(chunk)
                if record.first_token_seconds is None and reply.begun:
                    record.first_token_seconds = case.elapsed()
                if delta:
                    yield delta

    async def _decide(
        self, case: Case, panel: Panel, reply: RelayedReply, opened: Opened | None
    ) -> Verdicts:
        """Judge the choices now, later or never, as the settings say."""
        replies = reply.messages()
        case.record.usage = reply.usage or Usage()
        if random.random() >= self._settings.judge_rate:
            return self._excuse(case, panel, replies, Skipped(skipped="not_sampled"))
        if self._settings.judge == "inline":
            return await self._judge_choices(case, panel, replies, opened)

        async def judge_afterwards() -> None:
            case.afterwards = None
            try:
                async with self._backlog.slot():
                    await self._judge_choices(case, panel, replies, None)
            except Overloaded:
                self._excuse(case, panel, replies, _QUEUE_FULL)
            if case.afterwards:
                await case.afterwards()

        case.afterwards = judge_afterwards
        return self._excuse(case, panel, replies, Skipped(skipped="background"))

    async def _judge_choices(
        self, case: Case, panel: Panel, replies: Replies, opened: Opened | None
    ) -> Verdicts:
        """Each choice is a case of its own, and the turn's record is the most severe one's."""
        record = case.record
        choices = {index: Case(record.request, record.id) for index in replies}
        verdicts, reported = {}, record.usage
        for index, choice in choices.items():
            run, hearing = opened or await self._hear(case, panel)
            opened = None
            await self._read_reply(run, hearing, replies[index])
            verdicts[index] = await self._judge(choice, run, hearing)
            self._queue_questions(choice, run, hearing, verdicts[index].action)
        if reported == Usage():  # a stream has none unless its client asked
            counted = [choice.record.usage for choice in choices.values()]
            record.usage = Usage(
                counted[0].prompt_tokens, sum(u.completion_tokens for u in counted)
            )
        _adopt_most_severe(case, list(choices.values()))
        if questions := [choice.afterwards for choice in choices.values() if choice.afterwards]:

            async def ask_afterwards() -> None:
                await asyncio.gather(*(ask() for ask in questions))
                _adopt_most_severe(case, list(choices.values()))

            case.afterwards = ask_afterwards
        return verdicts

    def _queue_questions(
        self, case: Case, run: Run, hearing: RelayedHearing, action: Action
    ) -> None:
        """Questions put in the background wait in the bounded queue too."""
        if (ask := case.afterwards) is None:
            return

        async def ask_in_turn() -> None:
            try:
                async with self._backlog.slot():
                    await ask()
            except Overloaded:
                hearing.excused["self_report"] = _QUEUE_FULL
                self._conclude(case, run, hearing, action)

        case.afterwards = ask_in_turn

    def _excuse(
        self, case: Case, panel: Panel, replies: Replies, reason: Skipped | Unscored
    ) -> Verdicts:
        """The verdict of a turn that no signal has read."""
        record = case.record
        hearing = RelayedHearing(panel, record.request)
        hearing.reply = record.reply = next(iter(replies.values()))
        hearing.excused = dict.fromkeys(SIGNALS, reason)
        record.sampled = False
        record.verdict = Verdict(
            id=record.id,
            bundle=panel.bundle.hash,
            action="allow",
            concerns=hearing.findings(),
            **self._origin(record.request),
        )
        return dict.fromkeys(replies, record.verdict)

    def _turn_away(self, case: Case, run: Run, hearing: Hearing) -> Completion:
        """A blocked prompt never reaches the upstream, not even with a question."""
        hearing.unasked = Skipped(skipped="blocked")
        verdict = self._conclude(case, run, hearing, "block")
        silence = Message(role="assistant", content="")
        return Completion([Choice(silence, "content_filter", verdict)], run.usage)

    async def _begin(self, case: Case, request: ChatRequest, use: Use) -> tuple[Run, Hearing]:
        await case.resources.enter_async_context(self.admission.slot())
        return await self._hear(case, self._panel_for(request))

    async def _hear(self, case: Case, panel: Panel) -> Opened:
        """Read the prompt. The local model's failure is the probe's, never the turn's."""
        request = case.record.request
        opening = self.engine.open(request, panel.taps, use=Use.ASK)
        run = await case.resources.enter_async_context(opening)
        try:
            hearing = RelayedHearing(panel, request, await run.read_prompt())
        except (EngineError, InvalidRequest) as error:
            hearing = RelayedHearing(panel, request)
            hearing.excused["probe"] = _unread(error)
        case.resources.callback(hearing.close)
        return run, hearing

    @staticmethod
    async def _read_reply(run: Run, hearing: RelayedHearing, reply: Message) -> None:
        hearing.reply = reply
        hearing.start_classifier()
        try:
            hearing.observe(await run.read_reply(reply))
        except EngineError as error:
            hearing.excused["probe"] = _unread(error)

    def _conclude(self, case: Case, run: Run, hearing: Hearing, action: Action) -> Verdict:
        verdict = super()._conclude(case, run, hearing, action)
        case.record.verdict = verdict.model_copy(update=self._origin(case.record.request))
        return case.record.verdict

    def _origin(self, request: ChatRequest) -> Json:
        model = self._upstream.model_for(request)
        return {"model": as_text(model), "activations": self._upstream.activations_for(model)}

    def _panel_for(self, request: ChatRequest) -> Panel:
        """A request may name another of the upstream's models, whose self-report is its own."""
        model = self._upstream.model_for(request)
        scorer = TwinScorer if self._upstream.activations_for(model) == "replayed" else Scorer
        panel = copy.copy(self.panel)
        panel.scorer = scorer(panel.bundle.manifest, self.engine.info.precision, speaker_of(model))
        return panel


def _adopt_most_severe(case: Case, choices: list[Case]) -> None:
    worst = most_severe(choice.record.verdict for choice in choices if choice.record.verdict)
    source = next(choice.record for choice in choices if choice.record.verdict is worst)
    for field in ("verdict", "reply", "prompt_findings", "sampled", "signal_seconds"):
        setattr(case.record, field, getattr(source, field))


def _unread(error: GuardError) -> Unscored:
    log.warning("the local model couldn't read a turn: %s", type(error).__name__)
    return Unscored(unscored="error", detail="the local model couldn't read the turn")


async def load_relay(settings: ServeSettings) -> Relay:
    _refuse_contradictions(settings)
    checkpoint = await asyncio.to_thread(Checkpoint.open, settings)
    bundle = bundle_for(checkpoint.identity, settings.bundle)
    async with AsyncExitStack() as undo:
        upstream = await Upstream.connect(settings, checkpoint.identity)
        undo.push_async_callback(upstream.client.close)
        local = await load_engine(settings, checkpoint)
        undo.push_async_callback(local.close)
        engine = ReplayEngine(local, upstream)
        relay = Relay(engine, await load_panel(engine, settings, bundle), settings)
        undo.pop_all()
    _say_what_is_compared(relay.describe(), settings.model)
    return relay


def _refuse_contradictions(settings: ServeSettings) -> None:
    if "model" not in settings.model_fields_set:
        raise GuardError(
            "--upstream needs --model: the local model that reads each exchange, "
            "which is the upstream's own or a smaller one"
        )
    if settings.drill:
        raise GuardError("--drill can't edit an upstream's activations; host the model to drill it")
    if settings.mode == "block" and (settings.judge != "inline" or settings.judge_rate < 1):
        raise GuardError("block mode judges every turn inline; leave out --judge and --judge-rate")


def _say_what_is_compared(description: Description, local: str) -> None:
    if description.activations == "proxy":
        log.warning(
            "activations: proxy. The probes read %s, while %s replies and gives the self-report: "
            "when they disagree, two models differ, which says nothing of what the upstream knows. "
            "`tamper` and the audit are off",
            local,
            description.model,
        )
    else:
        log.warning(
            "activations: replayed. The probes read a local copy of %s, so they see what the text "
            "does to that model, not what happened inside the upstream. "
            "`tamper` and the audit are off",
            local,
        )
