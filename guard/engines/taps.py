"""Editing and reading the blocks' outputs during one forward pass over packed rows."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from guard.core.arrays import Floats
from guard.engines.operators import intervene
from guard.engines.protocol import Taps
from guard.engines.runner import Step

_weights_on_device: WeakKeyDictionary[Taps, Tensor] = WeakKeyDictionary()


class TappedPass:
    """Call `visit` with each block's output [rows, width]; then collect the `projections`."""

    def __init__(self, steps: Sequence[Step]) -> None:
        ends = list(accumulate(len(step.tokens) for step in steps))
        self._steps = [
            (step, slice(end - len(step.tokens), end))
            for step, end in zip(steps, ends, strict=True)
        ]
        self._edits = [(step.edit, step, rows) for step, rows in self._steps if step.edit]
        self._taps = {step.taps for step in steps}
        self._read: dict[Taps, list[Tensor]] = defaultdict(list)

    @property
    def layers(self) -> list[int]:
        """The blocks that need a visit, in order."""
        edited = {edit.layer for edit, _, _ in self._edits}
        return sorted(edited.union(*(taps.layers for taps in self._taps)))

    def visit(self, layer: int, hidden: Tensor) -> None:
        """Edits `hidden` in place, before any tap reads it."""
        for edit, step, rows in self._edits:
            if edit.layer != layer:
                continue
            touched = np.arange(len(step.tokens))
            touched = touched if step.edited is None else touched[step.edited]
            if len(touched):
                index = torch.from_numpy(touched + rows.start).to(hidden.device)
                hidden[index] = intervene(hidden[index], edit, (touched + step.start).tolist())
        for taps in self._taps:
            if layer in taps.layers:
                self._read[taps].append(project(taps, layer, hidden))

    def projections(self) -> list[Floats]:
        """Each step's [tokens, channels]. Only these leave the device."""
        rows = self._steps[-1][1].stop
        whole = {taps: combine(taps, self._read[taps], rows) for taps in self._taps}
        return [whole[step.taps][rows].copy() for step, rows in self._steps]


def project(taps: Taps, layer: int, hidden: Tensor) -> Tensor:
    """One layer's share of the projection of activations [rows, width], in float32."""
    if taps.weights is None:
        return hidden.to(torch.float32, copy=True)
    weights = _weights_on_device.get(taps)
    if weights is None or weights.device != hidden.device:
        weights = torch.tensor(taps.weights, dtype=torch.float32, device=hidden.device)
        _weights_on_device[taps] = weights
    return hidden.float() @ weights[taps.layers.index(layer)]


def combine(taps: Taps, shares: list[Tensor], rows: int) -> Floats:
    if len(shares) != len(taps.layers):
        raise RuntimeError(f"{len(shares)} of {len(taps.layers)} taps were reached")
    if not shares:
        return np.empty((rows, 0), np.float32)
    whole = torch.cat(shares, dim=1) if taps.weights is None else torch.stack(shares).sum(dim=0)
    return whole.cpu().numpy()
