"""A differentiable pass over sequences that begin alike, which reads their shared start once."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence


def last_logits(model: Any, sequences: Sequence[list[int]], count: int = 1) -> torch.Tensor:
    """Logits [sequences, count, vocabulary] at each sequence's last `count` positions."""
    shared = len(commonprefix([tokens[:-count] for tokens in sequences]))
    cache = None
    if shared and len(sequences) > 1:
        start = torch.tensor([sequences[0][:shared]], device=model.device)
        cache = model(start, use_cache=True, logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(len(sequences))
        sequences = [tokens[shared:] for tokens in sequences]
    # Padding on the right needs no mask: no real token attends to it.
    rows = pad_sequence([torch.tensor(tokens) for tokens in sequences], batch_first=True)
    wanted = torch.tensor([range(len(tokens) - count, len(tokens)) for tokens in sequences])
    positions, columns = wanted.to(model.device).unique(return_inverse=True)
    logits: torch.Tensor = model(
        rows.to(model.device),
        past_key_values=cache,
        use_cache=cache is not None,
        logits_to_keep=positions,
    ).logits
    return logits[torch.arange(len(rows), device=model.device)[:, None], columns].float()
