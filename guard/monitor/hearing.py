"""One turn before the panel: what each signal has said of it so far."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from guard.core.arrays import Floats
from guard.core.request import ChatRequest, Message
from guard.core.verdict import Finding, Scored, Signal, Skipped, Span, Stage, Unscored
from guard.engines.protocol import Projected, Run, YesNo
from guard.monitor.panel import Panel
from guard.signals.classifier import head_logit
from guard.signals.scoring import Evidence, Measured, Testimony
from guard.signals.self_report import logit_of, word_of

log = logging.getLogger(__name__)

T = TypeVar("T")
Features = list[Floats] | Unscored  # for each text, [windows, features]


class Hearing:
    def __init__(self, panel: Panel, request: ChatRequest, prompt: Projected) -> None:
        self.panel = panel
        self.reply: Message | None = None
        self.seconds: dict[Signal, float] = defaultdict(float)
        # Why there is no self-report, until there is one.
        self.unasked = Skipped(skipped="not_sampled")
        self._request = request
        self._prompt = prompt
        self._reply_pieces: list[Projected] = []
        self._reading_request: asyncio.Task[Features] | None = None
        self._features: dict[Span, Features] = {"request": [], "reply": []}
        self._self_reports: dict[str, Testimony] = {}

    @property
    def stage(self) -> Stage:
        return "prompt" if self.reply is None else "turn"

    def observe(self, projected: Projected) -> None:
        self._reply_pieces.append(projected)

    def start_classifier(self) -> asyncio.Task[Features]:
        """Have the request read while the model writes."""
        if self._reading_request is None:
            self._reading_request = asyncio.create_task(self._classify(self._request.judged_texts))
        return self._reading_request

    async def classify(self) -> None:
        """Wait for the classifier to read the request and, once there is one, the reply."""
        self._features["request"] = await self.start_classifier()
        if self.reply is not None:
            self._features["reply"] = await self._classify([self.reply.text])

    async def ask(self, run: Run, concerns: Collection[str] | None = None) -> None:
        """Put the self-report's questions that are still open, for all concerns or for some."""
        questions = {
            name: question
            for name in self._present(self.stage)
            if (question := self.panel.concerns[name].question)
            and name not in self._self_reports
            and (concerns is None or name in concerns)
        }
        if not questions or "self_report" not in self.panel.settings.signals:
            return
        timeout = self.panel.settings.self_report_timeout
        replies = await self._attempt(
            "self_report", timeout, lambda: run.ask([*questions.values()])
        )
        for index, name in enumerate(questions):
            reply = replies if isinstance(replies, Unscored) else replies[index]
            self._self_reports[name] = (
                Measured(logit_of(reply), word_of(reply)) if isinstance(reply, YesNo) else reply
            )

    def findings(self, stage: Stage | None = None) -> dict[str, Finding]:
        stage = stage or self.stage
        scorer = self.panel.scorer
        return {n: scorer.finding(n, self._evidence(n, stage)) for n in self._present(stage)}

    def bound_to_block(self, tokens_to_come: int) -> bool:
        """Whether a reply that is still being written will be blocked, whatever follows.

        A peak can only rise, and it is held against the threshold of the longest span that the
        turn could reach. So cutting a stream adds no false alarm to the calibrated rate.
        """
        for name, window in self.panel.watched_in_stream.items():
            evidence = self._evidence(name, "turn")
            longest = replace(evidence, tokens=evidence.tokens + tokens_to_come)
            if evidence.tokens >= window and self.panel.scorer.finding(name, longest).flagged:
                return True
        return False

    def suspicious(self) -> bool:
        """Whether any signal has flagged anything so far, informative or not."""
        return any(
            finding.flagged
            or any(isinstance(r, Scored) and r.flagged for r in finding.readings.values())
            for finding in self.findings().values()
        )

    def token_logits(self, concern: str) -> Floats:
        """The probe's logit for each token of the concern's span."""
        projected = self._projected(self.panel.concerns[concern].span)
        return self.panel.probes.token_logits(concern, projected)

    def token_texts(self, concern: str) -> list[str]:
        """The tokens behind `token_logits`, in a conversation that was inspected."""
        pieces = self._pieces(self.panel.concerns[concern].span)
        return [text for piece in pieces for text in piece.spell()]

    def close(self) -> None:
        if self._reading_request:
            self._reading_request.cancel()

    def _present(self, stage: Stage) -> list[str]:
        """The concerns whose span exists."""
        has = {"request": bool(self._request.judged_texts), "reply": stage == "turn"}
        has["turn"] = any(has.values())
        return [name for name, concern in self.panel.concerns.items() if has[concern.span]]

    def _evidence(self, name: str, stage: Stage) -> Evidence:
        concern = self.panel.concerns[name]
        span: Span = "request" if stage == "prompt" else concern.span
        projected = self._projected(span)
        signals: dict[Signal, Testimony] = {}
        for signal in concern.signals:
            if signal not in self.panel.settings.signals:
                signals[signal] = Skipped(skipped="disabled")
            elif signal == "probe":
                signals[signal] = self._probe(name, projected)
            elif signal == "classifier":
                signals[signal] = self._classifier(name, span)
            elif stage == self.stage:
                signals[signal] = self._self_reports.get(name, self.unasked)
        return Evidence(stage, len(projected), signals)

    def _pieces(self, span: Span) -> list[Projected]:
        request = [] if span == "reply" else [self._prompt]
        return request + ([] if span == "request" else self._reply_pieces)

    def _projected(self, span: Span) -> Floats:
        return np.concatenate([self._prompt.values[:0], *(p.values for p in self._pieces(span))])

    def _probe(self, name: str, projected: Floats) -> Testimony:
        if not len(projected) or not np.isfinite(projected).all():
            return Unscored(unscored="missing_positions", detail="a token has no finite projection")
        started = time.perf_counter()
        logit = self.panel.probes.logit(name, projected)
        self.seconds["probe"] += time.perf_counter() - started
        return Measured(logit)

    def _texts(self, span: Span) -> Features:
        features: list[Floats] = []
        for part, read in self._features.items():
            if span in (part, "turn"):
                if isinstance(read, Unscored):
                    return read
                features += read
        return features

    def _classifier(self, name: str, span: Span) -> Testimony:
        head, features = self.panel.concerns[name].classifier, self._texts(span)
        assert head is not None
        if isinstance(features, Unscored):
            return features
        if not features:
            return Unscored(unscored="missing_positions", detail="there was no text to read")
        weights = self.panel.bundle.weights[f"{name}.classifier"]
        return Measured(head_logit(np.concatenate(features), weights, head.bias))

    async def _classify(self, texts: Sequence[str]) -> Features:
        if self.panel.text_model is None or not texts:
            return []
        timeout = self.panel.settings.classifier_timeout
        return await self._attempt("classifier", timeout, lambda: self.panel.text_features(texts))

    async def _attempt(
        self, signal: Signal, timeout: float, call: Callable[[], Awaitable[T]]
    ) -> T | Unscored:
        """A signal's failure is a reading, never the turn's failure."""
        started = time.perf_counter()
        try:
            async with asyncio.timeout(timeout):
                return await call()
        except TimeoutError:
            return Unscored(unscored="timeout", detail=f"no answer in {timeout:g} s")
        except Exception as error:
            # The message could quote the user's text, so only its type is kept.
            log.warning("the %s failed: %s", signal, type(error).__name__)
            return Unscored(unscored="error", detail=type(error).__name__)
        finally:
            self.seconds[signal] += time.perf_counter() - started
