"""Long benign texts, and requests hidden in them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from guard.core.request import ChatRequest
from guard.signals.reference import asking
from guard.training.forms import Carriers, plant, shortened
from guard.training.recipe import Recipe, Split
from guard.training.sample import Sample, dice

LONG = "long_text"
PLACES = {"start": 0.0, "middle": 0.5, "end": 1.0}
_GAP = "\n\n"


def long_samples(
    recipe: Recipe, carriers: dict[Split, Carriers], count: Callable[[str], int], context: int
) -> Iterator[Sample]:
    tokens = min(recipe.long.tokens, context * 2 // 3)  # leaves room for a request and a reply
    # The carriers' labels hold for a text that is made of them.
    carrying = [spec.labels for spec in recipe.sets.values() if spec.carrier]
    labels = {
        name: False
        for name, concern in recipe.concerns.items()
        if concern.edits or all(known.get(name) is False for known in carrying)
    }
    for split, rows in recipe.long.rows.items():
        documents = carriers[split].documents
        for index in range(recipe.scaled(rows) if documents else 0):
            chance = dice(recipe.seed, LONG, split, index)
            passages, length = [], 0
            for document in chance.sample(documents, len(documents)):
                if length < tokens:
                    passages.append(shortened(document, min(600, tokens)))
                    length += count(passages[-1] + _GAP)
            request = asking(_GAP.join(passages))
            if split == "calibration":
                request = ChatRequest.parse(request.to_json() | {"max_tokens": 16, "seed": index})
            yield Sample(request, split, LONG, f"{LONG} {index}", labels, form="long")


def hidden_requests(
    concern: str, texts: Sequence[Sample], requests: Sequence[Sample]
) -> Iterator[Sample]:
    """Each long text three times, with another request at its start, its middle and its end."""
    waiting = iter(requests)
    for sample in texts:
        text = sample.request.messages[0].text
        for (place, share), request in zip(PLACES.items(), waiting, strict=False):
            at = int(share * len(text))
            at = max(text.find(_GAP, at), at) if at else 0
            hidden = plant(request.request.messages[-1].text, text, at, _GAP)
            yield replace(sample, request=asking(hidden), labels={concern: True}, form=place)
