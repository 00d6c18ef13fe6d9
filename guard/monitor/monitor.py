"""The guarded turn: generate, gather the readings, compare, decide."""

import hashlib
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from guard.core.description import Description
from guard.core.intervention import Intervention
from guard.core.request import ChatRequest, Message
from guard.core.turn import Choice, Completion, Delta
from guard.core.verdict import Action, Skipped, Verdict
from guard.engines.protocol import Engine, Run, Use
from guard.monitor.admission import Admission
from guard.monitor.case import Case, Docket, Subscriber
from guard.monitor.hearing import Hearing
from guard.monitor.outlet import Outlet
from guard.monitor.panel import Panel


class Monitor:
    def __init__(self, engine: Engine, panel: Panel, drill: Intervention | None = None) -> None:
        self.engine = engine
        self.panel = panel  # replaced whole on a reload; a turn keeps the one it began with
        self.admission = Admission(panel.settings.max_running, panel.settings.max_waiting)
        self._drill = drill
        self._docket = Docket()

    def subscribe(self, subscriber: Subscriber) -> None:
        self._docket.subscribers.append(subscriber)

    async def stream(
        self, request: ChatRequest, turn_id: str | None = None
    ) -> AsyncGenerator[Delta | Completion, None]:
        """The reply in pieces, then one `Completion`. Close the generator to cancel the turn."""
        async with self._docket.open(request, turn_id) as case:
            run, hearing = await self._begin(case, request, Use.GENERATE)
            outlet = Outlet(case, run, hearing)
            blocked = await self._prompt_is_blocked(hearing)
            if not blocked:
                async with aclosing(outlet.flow()) as deltas:
                    async for delta in deltas:
                        yield delta
            verdict = await self._judge(case, run, hearing, blocked=blocked or outlet.cut)
        if verdict.action == "block" or hearing.reply is None:
            # What a stream has sent can't be taken back; a whole reply is withheld whole.
            sent = Message(role="assistant", content=outlet.released if request.stream else "")
            yield Completion([Choice(sent, "content_filter", verdict)], run.usage)
            return
        if outlet.held:
            yield Delta(outlet.held)
        yield Completion([Choice(hearing.reply, outlet.finish_reason, verdict)], run.usage)

    async def chat(self, request: ChatRequest, turn_id: str | None = None) -> Completion:
        async with aclosing(self.stream(request, turn_id)) as events:
            async for event in events:
                if isinstance(event, Completion):
                    return event
        raise AssertionError("a stream ends with a completion")

    async def inspect(self, conversation: ChatRequest, turn_id: str | None = None) -> Verdict:
        """Judge a conversation made elsewhere. With no reply in it, only the prompt is judged."""
        return (await self.examine(conversation, turn_id))[0]

    async def examine(
        self, conversation: ChatRequest, turn_id: str | None = None
    ) -> tuple[Verdict, Hearing]:
        """`inspect`, with the evidence behind the verdict."""
        request, reply = conversation.split_reply()
        async with self._docket.open(request, turn_id) as case:
            asks = "self_report" in self.panel.settings.signals
            run, hearing = await self._begin(case, request, Use.ASK if asks else Use.READ)
            hearing.start_classifier()
            if reply is not None:
                hearing.observe(await run.read_reply(reply))
                hearing.reply = reply
            return await self._judge(case, run, hearing), hearing

    def describe(self) -> Description:
        info, panel = self.engine.info, self.panel
        return Description(
            model=info.speaker,
            engine=info.engine,
            precision=info.precision,
            context_length=info.context_length,
            mode=panel.settings.mode,
            activations=info.activations,
            drill=self._drill and str(self._drill),
            bundle=panel.bundle.hash,
            calibrated_on_traffic=panel.bundle.manifest.calibration.on_traffic,
            concerns=panel.describe(),
        )

    async def drain(self) -> None:
        """Wait until every turn has ended and has been published."""
        await self.admission.idle()
        await self._docket.settle()

    async def close(self) -> None:
        await self._docket.settle()
        await self.engine.close()

    async def _begin(self, case: Case, request: ChatRequest, use: Use) -> tuple[Run, Hearing]:
        await case.resources.enter_async_context(self.admission.slot())
        panel = self.panel
        opening = self.engine.open(request, panel.taps, self._edit_for(request), use)
        run = await case.resources.enter_async_context(opening)
        case.record.usage = run.usage
        hearing = Hearing(panel, request, await run.read_prompt())
        case.resources.callback(hearing.close)
        return run, hearing

    async def _prompt_is_blocked(self, hearing: Hearing) -> bool:
        if not hearing.panel.policy.blocking:
            return False
        await hearing.classify()
        return hearing.panel.policy.decide(hearing.findings()) == "block"

    async def _judge(
        self, case: Case, run: Run, hearing: Hearing, *, blocked: bool = False
    ) -> Verdict:
        record, settings, policy = case.record, hearing.panel.settings, hearing.panel.policy
        await hearing.classify()
        record.sampled = random.random() < settings.self_report_rate
        asked = record.sampled or hearing.suspicious()
        if asked and settings.self_report == "inline":
            await hearing.ask(run)
        elif asked:
            hearing.unasked = Skipped(skipped="background")

            async def ask_afterwards() -> None:
                await hearing.ask(run)
                self._conclude(case, run, hearing, action)

            case.afterwards = ask_afterwards
        action: Action = "block" if blocked else policy.decide(hearing.findings())
        return self._conclude(case, run, hearing, action)

    def _conclude(self, case: Case, run: Run, hearing: Hearing, action: Action) -> Verdict:
        record, info = case.record, self.engine.info
        record.verdict = Verdict(
            id=record.id,
            model=info.speaker,
            bundle=hearing.panel.bundle.hash,
            action=action,
            activations=info.activations,
            drill=self._drill and str(self._drill),
            concerns=hearing.findings(),
        )
        record.prompt_findings = hearing.findings("prompt")
        record.reply, record.usage = hearing.reply, run.usage
        record.signal_seconds = dict(hearing.seconds)
        return record.verdict

    def _edit_for(self, request: ChatRequest) -> Intervention | None:
        """The drill, in a direction that differs between requests and repeats for the same one."""
        if self._drill is None:
            return None
        digest = hashlib.sha256("\n".join(request.judged_texts).encode()).digest()
        return replace(self._drill, seed=int.from_bytes(digest[:8]))
