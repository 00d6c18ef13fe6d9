"""A bundle's signals made ready to serve, with the policy. A reload swaps the whole panel."""

import asyncio
import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from guard.core.arrays import Floats
from guard.core.config import MonitorSettings
from guard.core.description import ConcernDescription, SignalDescription
from guard.core.verdict import PAIRS
from guard.engines.protocol import EngineInfo, Taps
from guard.monitor.policy import Policy
from guard.signals.bundle import Bundle
from guard.signals.classifier import TextModel, windows
from guard.signals.manifest import Concern
from guard.signals.probe import Probes
from guard.signals.scoring import Scorer

log = logging.getLogger(__name__)

_PIECE, _PIECE_OVERLAP = 20_000, 2_000  # characters


class Panel:
    def __init__(self, bundle: Bundle, info: EngineInfo, settings: MonitorSettings) -> None:
        manifest = bundle.manifest
        self.bundle = bundle
        self.settings = settings
        # A replay can't see inside the model that wrote the reply.
        self.concerns = {
            name: concern
            for name, concern in manifest.concerns.items()
            if name != "tamper" or info.activations == "served"
        }
        self.policy = Policy.of(settings, self.concerns)
        self.probes = Probes(bundle)
        self.taps = self.probes.taps if "probe" in settings.signals else Taps()
        # A copy of the bundle's model in a folder is the same speaker.
        speaker = manifest.model.name if info.activations == "served" else info.speaker
        self.scorer = Scorer(manifest, info.precision, speaker)
        if not self.scorer.calibrated:
            log.warning(
                "the bundle has no thresholds for %s, so another precision's are used; "
                "set them with `guard calibrate`",
                info.precision,
            )
        # Blocking concerns that can be judged while the reply is written, and their windows.
        self.watched_in_stream = {
            name: concern.probe.window
            for name, concern in self.concerns.items()
            if name in self.policy.blocking
            and concern.span == "turn"
            and concern.probe
            and concern.probe.pooling == "peak"
            and "probe" in settings.signals
            and self.scorer.informative(name, "probe")
        }
        wanted = "classifier" in settings.signals
        self.text_model = TextModel(manifest.classifier) if manifest.classifier and wanted else None
        self._classifier_thread = ThreadPoolExecutor(1, thread_name_prefix="classifier")

    @property
    def holdback(self) -> float:
        """Tokens kept from a stream: all, when a blocking concern can judge only a whole reply."""
        on_reply = {name for name in self.policy.blocking if self.concerns[name].span != "request"}
        if on_reply - self.watched_in_stream.keys():
            return math.inf
        return self.settings.holdback_tokens if on_reply else 0

    async def text_features(self, texts: Sequence[str]) -> list[Floats]:
        """[windows, features] for each piece of the texts.

        Pieces queue one at a time, so that a huge request takes turns with the others, and costs
        nothing more once it has timed out.
        """
        assert self.text_model is not None
        loop, read = asyncio.get_running_loop(), self.text_model.features
        features = []
        for text in texts:
            for piece in windows(len(text), _PIECE, _PIECE - _PIECE_OVERLAP):
                features += await loop.run_in_executor(self._classifier_thread, read, [text[piece]])
        return features

    def describe(self) -> dict[str, ConcernDescription]:
        return {name: self._describe(name, concern) for name, concern in self.concerns.items()}

    def _describe(self, name: str, concern: Concern) -> ConcernDescription:
        scorer = self.scorer
        return ConcernDescription(
            span=concern.span,
            question=concern.question,
            alerts=concern.alerts,
            blocks=name in self.policy.blocking,
            signals={
                signal: SignalDescription(
                    informative=scorer.informative(name, signal),
                    validation=scorer.validation(name, signal),
                )
                for signal in concern.signals
            },
            combined=scorer.validation(name, "combined"),
            baselines={
                pair: scorer.baseline(name, pair)
                for pair, signals in PAIRS.items()
                if set(signals) <= set(concern.signals)
            },
        )
