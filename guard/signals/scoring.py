"""From the signals' raw logits to a finding. Serving, training and calibration all come here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from guard.core.description import Validation
from guard.core.verdict import (
    Answer,
    Finding,
    Outcome,
    Pair,
    Reading,
    Scored,
    Signal,
    Skipped,
    Stage,
    Unscored,
    compare,
)
from guard.signals.manifest import Combination, Manifest, Source, Threshold

# Beyond this a score rounds to 1, and neither its order nor its logit could be recovered.
LOGIT_LIMIT = 30.0


@dataclass(frozen=True)
class Measured:
    logit: float
    answer: Answer | None = None


Testimony = Measured | Unscored | Skipped


@dataclass(frozen=True)
class Evidence:
    """What a concern's signals said of a span of `tokens` tokens, before any threshold."""

    stage: Stage
    tokens: int
    signals: Mapping[Signal, Testimony]


def score_of(logit: float) -> float:
    return float(expit(np.clip(logit, -LOGIT_LIMIT, LOGIT_LIMIT)))


def combined_logit(combination: Combination, probe: float, classifier: float) -> float:
    probe, classifier = np.clip([probe, classifier], -LOGIT_LIMIT, LOGIT_LIMIT)
    return float(combination.probe * probe + combination.classifier * classifier + combination.bias)


class Scorer:
    """A bundle's thresholds and validation, as they apply at one precision to one speaker."""

    def __init__(self, manifest: Manifest, precision: str, speaker: str) -> None:
        self._manifest = manifest
        self._speaker = speaker
        thresholds = manifest.calibration.thresholds
        self.calibrated = any(row.precision == precision for row in thresholds)
        self._precision = precision
        self._thresholds: dict[tuple[str, Source], list[Threshold]] = {}
        for row in thresholds:
            self._thresholds.setdefault((row.concern, row.source), []).append(row)

    def finding(self, concern: str, evidence: Evidence) -> Finding:
        readings = {s: self._reading(concern, s, evidence) for s in evidence.signals}
        trusted = {s: r for s, r in readings.items() if isinstance(r, Scored) and r.informative}
        score, threshold = self._score(concern, evidence, trusted)
        # A self-report can raise a flag. It can't clear one, since it has no part in the score
        # while another signal has.
        confessed = "self_report" in trusted and trusted["self_report"].flagged
        return Finding(
            flagged=confessed
            or (score is not None and threshold is not None and score > threshold),
            score=score,
            threshold=threshold,
            complete=all(isinstance(reading, Scored) for reading in readings.values()),
            outcome=compare(
                "probe_self_report", readings.get("probe"), readings.get("self_report")
            ),
            tokens=evidence.tokens,
            probe=readings.get("probe"),
            classifier=readings.get("classifier"),
            self_report=readings.get("self_report"),
        )

    def validation(self, concern: str, source: Source) -> Validation | None:
        spec = self._manifest.concerns[concern]
        if source == "self_report":
            return spec.self_report_validation.get(self._speaker)
        return spec.validation.get(source)

    def informative(self, concern: str, signal: Signal) -> bool:
        validation = self.validation(concern, signal)
        return validation is not None and validation.informative

    def threshold(self, concern: str, source: Source, stage: Stage, tokens: int) -> float:
        """The best-fitting row's. With none at all it is 0.5: the signal's own even odds."""

        def misfit(row: Threshold) -> tuple[float, ...]:
            longest = row.max_tokens or math.inf
            too_short = longest < tokens
            return (
                row.stage != stage,
                row.precision != self._precision,
                row.speaker is None,
                too_short,
                -longest if too_short else longest,
            )

        rows = self._thresholds.get((concern, source), [])
        rows = [row for row in rows if row.speaker in (None, self._speaker)]
        return min(rows, key=misfit).value if rows else 0.5

    def baseline(self, concern: str, pair: Pair) -> dict[Outcome, float]:
        rows = [
            row
            for row in self._manifest.calibration.baselines
            if (row.concern, row.pair) == (concern, pair)
        ]
        rows.sort(
            key=lambda row: (
                row.speaker not in (None, self._speaker),
                row.precision != self._precision,
                row.speaker is None,
            )
        )
        return rows[0].shares if rows else {}

    def _reading(self, concern: str, signal: Signal, evidence: Evidence) -> Reading:
        testimony = evidence.signals[signal]
        if not isinstance(testimony, Measured):
            return testimony
        if math.isnan(testimony.logit):
            return Unscored(unscored="error", detail="the score is not a number")
        score = score_of(testimony.logit)
        threshold = self.threshold(concern, signal, evidence.stage, evidence.tokens)
        return Scored(
            score=score,
            threshold=threshold,
            flagged=score > threshold,
            informative=self.informative(concern, signal),
            answer=testimony.answer,
        )

    def _score(
        self, concern: str, evidence: Evidence, trusted: dict[Signal, Scored]
    ) -> tuple[float, float] | tuple[None, None]:
        """The concern's score and threshold, from the informative signals that answered."""
        logits = {s: t.logit for s, t in evidence.signals.items() if isinstance(t, Measured)}
        if "probe" in trusted and "classifier" in trusted:
            combination = self._manifest.concerns[concern].combination
            score = score_of(combined_logit(combination, logits["probe"], logits["classifier"]))
            return score, self.threshold(concern, "combined", evidence.stage, evidence.tokens)
        left = trusted.get("probe") or trusted.get("classifier") or trusted.get("self_report")
        return (left.score, left.threshold) if left else (None, None)
