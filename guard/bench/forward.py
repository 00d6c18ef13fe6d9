"""A differentiable pass over sequences that share an opening, which is read once."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence


def logits_after(
    model: Any,
    opening: list[int],
    rests: Sequence[list[int]],
    positions: Sequence[Sequence[int]] | None = None,
    hooks: AbstractContextManager[object] | None = None,
) -> torch.Tensor:
    """Logits [all positions, vocabulary] at each rest's `positions`; by default, at its last.

    `hooks` see the rests alone, as [rests, tokens, width].
    """
    cache = {}
    if opening:
        # `transformers` renamed the argument within the versions that are supported.
        renamed = "cache" in inspect.signature(model.forward).parameters
        name = "cache" if renamed else "past_key_values"
        output = model(
            torch.tensor([opening], device=model.device), use_cache=True, logits_to_keep=1
        )
        cache[name] = output[name]
        cache[name].reorder_cache(torch.zeros(len(rests), dtype=torch.long, device=model.device))
    # Padding on the right needs no mask: no real token attends to it.
    tokens = pad_sequence([torch.tensor(rest) for rest in rests], batch_first=True)
    positions = positions or [[len(rest) - 1] for rest in rests]
    wanted = [(row, position) for row, own in enumerate(positions) for position in own]
    rows, columns = torch.tensor(wanted, device=model.device).T
    kept, columns = columns.unique(return_inverse=True)
    with hooks or nullcontext():
        output = model(tokens.to(model.device), use_cache=bool(cache), logits_to_keep=kept, **cache)
    logits: torch.Tensor = output.logits[rows, columns]
    return logits.float()
