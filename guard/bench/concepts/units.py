"""An MLP as a set of units that each write a direction: its neurons, or a transcoder's features."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from guard.bench.sites import Site, module_of
from guard.core.errors import GuardError


@dataclass(frozen=True)
class Units:
    reads: torch.nn.Module  # its input gives the activations
    encode: Callable[[Tensor], Tensor]  # from that input to activations [..., units]
    writes: torch.nn.Module  # its output is what the units add up to
    decoder: Tensor  # [units, width]


def neurons(blocks: torch.nn.ModuleList, layer: int) -> Units:
    down = module_of(blocks, Site(layer, "neurons"))
    return Units(down, lambda hidden: hidden, down, down.get_parameter("weight").T)


def transcoder(blocks: torch.nn.ModuleList, layer: int, path: Path) -> Units:
    """From `W_enc`, `b_enc`, `W_dec` and, for JumpReLU, `threshold`, in safetensors or npz."""
    mlp = module_of(blocks, Site(layer, "mlp"))
    like = next(mlp.parameters())
    try:
        stored = dict(np.load(path)) if path.suffix == ".npz" else load_file(path)
        weights = {name.lower(): torch.as_tensor(value).to(like) for name, value in stored.items()}
        encoder, bias, decoder = weights["w_enc"], weights["b_enc"], weights["w_dec"]
    except KeyError as error:
        raise GuardError(f"the transcoder {path} has no {error}") from None
    except (OSError, ValueError, SafetensorError, BadZipFile) as error:
        raise GuardError(f"can't read the transcoder {path}: {error}") from None
    shape = len(bias), len(module_of(blocks, Site(layer, "neurons")).get_parameter("weight"))
    encoder = encoder if encoder.shape == shape[::-1] else encoder.T
    if decoder.shape != shape or encoder.shape != shape[::-1]:
        raise GuardError(f"the transcoder {path} is not for a model of width {shape[1]}")

    def encode(hidden: Tensor) -> Tensor:
        before = hidden @ encoder + bias
        return before * (before > weights.get("threshold", 0))

    # Where a norm follows the MLP, as in Gemma, transcoders predict that norm's output.
    return Units(mlp, encode, getattr(blocks[layer], "post_feedforward_layernorm", mlp), decoder)
