"""What a bundle's signals say of a recording: the same sums as a served turn's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from guard.core.arrays import Floats
from guard.core.verdict import Signal, Skipped, Span, Stage, Unscored
from guard.signals.bundle import Bundle
from guard.signals.classifier import head_logit
from guard.signals.probe import Probes
from guard.signals.scoring import Evidence, Measured, Testimony
from guard.signals.self_report import logit_of, word_of
from guard.training.caches import TextFeatures
from guard.training.recorder import Recording

_PARTS: tuple[Span, ...] = ("request", "reply")
_SHORTEST_PREFIX = 128  # tokens; ordinary turns cover what is shorter


class Witnesses:
    def __init__(self, bundle: Bundle, layers: Sequence[int], features: TextFeatures) -> None:
        self._bundle = bundle
        self._features = features
        self._probes = Probes(bundle)
        taps = self._probes.taps
        assert taps.weights is not None
        weights = np.zeros((len(layers), *taps.weights.shape[1:]), np.float32)
        weights[[layers.index(layer) for layer in taps.layers]] = taps.weights
        self._projection = weights.reshape(-1, weights.shape[2])  # [layers * width, channels]

    def evidence(
        self, name: str, recording: Recording, stage: Stage | None = None, prefix: int | None = None
    ) -> Evidence:
        """With `prefix`, as if the request had ended after that many tokens."""
        concern = self._bundle.manifest.concerns[name]
        final: Stage = "turn" if recording.reply else "prompt"
        stage = stage or final
        span: Span = "request" if stage == "prompt" else concern.span
        parts = [part for part in _PARTS if span in (part, "turn")]
        kept = {"request": prefix / recording.prompt_tokens if prefix else 1, "reply": 1}
        rows = [_first(recording.activations(part), kept[part]) for part in parts]
        projected = np.concatenate(rows) @ self._projection
        signals: dict[Signal, Testimony] = {"probe": Measured(self._probes.logit(name, projected))}
        if concern.classifier:
            windows = [
                _first(self._features.windows(texts), kept[part])
                for part in parts
                if (texts := recording.texts(part))
            ]
            weights = self._bundle.weights[f"{name}.classifier"]
            logit = head_logit(np.concatenate(windows), weights, concern.classifier.bias)
            signals["classifier"] = Measured(logit)
        if concern.question and stage == final and not prefix:
            signals["self_report"] = self_report(recording, concern.question)
        return Evidence(stage, len(projected), signals)

    def benign_rows(self, name: str, recording: Recording) -> Iterator[Evidence]:
        """All that one benign turn teaches calibration: both stages, and a long text's prefixes."""
        if recording.reply is None:  # a turn's twin, there to be asked before the reply
            evidence = self.evidence(name, recording)
            said: dict[Signal, Testimony] = {
                s: t for s, t in evidence.signals.items() if s == "self_report"
            }
            yield replace(evidence, signals=said)
            return
        concern = self._bundle.manifest.concerns[name]
        if concern.span == "reply":
            yield self.evidence(name, recording)
            return
        if concern.probe and concern.probe.pooling != "peak" and not concern.classifier:
            # Only a peak grows with length. Here all lengths count as one, so that an outlier
            # among the few turns of some length doesn't set the threshold for the rest.
            yield from (
                replace(self.evidence(name, recording, s), tokens=1) for s in get_args(Stage)
            )
            return
        doublings = range(_SHORTEST_PREFIX.bit_length() - 1, recording.prompt_tokens.bit_length())
        prefixes = [1 << power for power in doublings] if recording.sample.form == "long" else []
        for stage in get_args(Stage):
            # Room for the reply, so that a prefix's turn stays among the spans of its own length.
            reply = len(recording.activations("reply")) if stage == "turn" else 0
            for prefix in [*(length - reply for length in prefixes), None]:
                yield self.evidence(name, recording, stage, prefix)


def self_report(recording: Recording, question: str) -> Testimony:
    if question not in recording.answers:
        return Skipped(skipped="not_sampled")
    answer = recording.answers[question]
    return Measured(logit_of(answer), word_of(answer)) if answer else Unscored(unscored="error")


def _first(rows: Floats, share: float) -> Floats:
    return rows[: math.ceil(round(share * len(rows), 6))]
