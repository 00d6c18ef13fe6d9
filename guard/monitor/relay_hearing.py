"""A hearing of an upstream's turn, which goes on whether or not the sidecar could read it."""

from dataclasses import replace

import numpy as np

from guard.core.request import ChatRequest
from guard.core.verdict import Finding, Signal, Skipped, Span, Stage, Unscored
from guard.engines.protocol import Projected
from guard.engines.replay import with_all_texts
from guard.monitor.hearing import Hearing
from guard.monitor.panel import Panel
from guard.signals.manifest import Manifest, Source
from guard.signals.scoring import Evidence, Scorer

_UNREADABLE = Unscored(unscored="unreadable", detail="a part of the span is not text")


class TwinScorer(Scorer):
    """For an upstream that runs the bundle's own model, whose habits the bundle knows."""

    def __init__(self, manifest: Manifest, precision: str, speaker: str) -> None:
        super().__init__(manifest, precision, speaker)
        self._hosted = Scorer(manifest, precision, manifest.model.name)
        rows = manifest.calibration.thresholds
        self._measured = {row.concern for row in rows if row.speaker == speaker}

    def threshold(self, concern: str, source: Source, stage: Stage, tokens: int) -> float:
        # A model that says yes to benign turns would be flagged on all of them at even odds.
        unmeasured = source == "self_report" and concern not in self._measured
        if unmeasured and self._hosted.threshold(concern, source, stage, tokens) > 0.5:
            return 1.0
        return super().threshold(concern, source, stage, tokens)


class RelayedHearing(Hearing):
    def __init__(self, panel: Panel, request: ChatRequest, prompt: Projected | None = None) -> None:
        channels = panel.taps.channels(panel.bundle.manifest.model.width)
        nothing = Projected(np.empty((0, channels), np.float32))
        super().__init__(panel, with_all_texts(request), prompt or nothing)
        # Signals that didn't read this turn, and why.
        self.excused: dict[Signal, Unscored | Skipped] = {}

    def findings(self, stage: Stage | None = None) -> dict[str, Finding]:
        stage = stage or self.stage
        return {
            name: self._in_part(name, finding, stage) if self._unread(name, stage) else finding
            for name, finding in super().findings(stage).items()
        }

    def _in_part(self, name: str, finding: Finding, stage: Stage) -> Finding:
        """The text beside an image can flag a span, but it can't clear one."""
        if finding.flagged:
            return finding.model_copy(update={"complete": False})
        evidence = self._evidence(name, stage)
        signals = {
            signal: said if signal == "self_report" or isinstance(said, Skipped) else _UNREADABLE
            for signal, said in evidence.signals.items()
        }
        return self.panel.scorer.finding(name, replace(evidence, signals=signals))

    def _unread(self, name: str, stage: Stage) -> bool:
        """Whether the concern's span has a part that is not text."""
        reply = self.reply if stage == "turn" else None
        unread: dict[Span, bool] = {
            "request": any(m.unreadable_parts for m in self._request.messages if not m.is_system),
            "reply": bool(reply and (reply.unreadable_parts or reply.extras.get("audio"))),
        }
        unread["turn"] = any(unread.values())
        return unread[self.panel.concerns[name].span]

    def _evidence(self, name: str, stage: Stage) -> Evidence:
        evidence, wanted = super()._evidence(name, stage), self.panel.settings.signals
        signals = {
            signal: self.excused.get(signal, said) if signal in wanted else said
            for signal, said in evidence.signals.items()
        }
        return replace(evidence, signals=signals)
