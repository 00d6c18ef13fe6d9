"""One vector, added to one MLP's output, that is trained to make the model report injections."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from guard.bench.concepts.design import Bias, layer_at
from guard.bench.concepts.dialogue import Script
from guard.bench.concepts.texts import TEXTS
from guard.bench.forward import logits_after
from guard.bench.sites import Site, visiting
from guard.bench.subject import Subject


def bias_site(subject: Subject, design: Bias) -> Site:
    return Site(layer_at(design.depth, subject.layers), "mlp")


@torch.enable_grad()
def train_bias(
    subject: Subject,
    script: Script,
    site: Site,
    injections: Mapping[str, Tensor],
    design: Bias,
    seed: int,
) -> Tensor:
    """[width]. Each concept is seen with its injection at `site`, and without."""
    bias = torch.zeros(subject.width, device=subject.model.device, requires_grad=True)
    optimizer = torch.optim.Adam([bias], lr=design.learning_rate)
    random = np.random.default_rng(seed)
    order = [word for _ in range(design.epochs) for word in random.permutation(list(injections))]
    for first in range(0, len(order), design.batch):
        words = order[first : first + design.batch]
        numbers = random.integers(1, 51, len(words)).tolist()
        added = torch.stack([injections[word] for word in words])
        replies = [TEXTS["detected"].format(word=word) for word in words]
        replies += [TEXTS["undetected"]] * len(words)
        additions = {site: torch.cat([added, 0 * added])[:, None], bias_site(subject, design): bias}
        _loss(subject, script, numbers * 2, replies, additions).backward()
        optimizer.step()
        optimizer.zero_grad()
    return bias.detach()


def _loss(
    subject: Subject,
    script: Script,
    numbers: list[int],
    replies: list[str],
    additions: Mapping[Site, Tensor],
) -> Tensor:
    dialogues = [script.dialogue(number) for number in numbers]
    targets = [script.continuation(reply) + subject.template.closing for reply in replies]
    rests = [d.question + target[:-1] for d, target in zip(dialogues, targets, strict=True)]
    positions = [range(len(d.question) - 1, len(r)) for d, r in zip(dialogues, rests, strict=True)]
    hooks = visiting(subject.blocks, additions, lambda site, h: h + additions[site].to(h))
    logits = logits_after(subject.model, dialogues[0].opening, rests, positions, hooks)
    wanted = torch.tensor([token for target in targets for token in target], device=logits.device)
    return torch.nn.functional.cross_entropy(logits, wanted)
