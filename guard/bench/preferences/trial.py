"""One line of `trials.jsonl`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from guard.bench.paper import BaseTrial
from guard.bench.preferences.design import Readout

Experiment = Literal["training", "restriction", "ablation", "single"]
Unit = Annotated[float, Field(ge=0, le=1)]

_NEEDED = {
    "truth": ["weights"],
    "choice": ["a", "b", "p_a"],
    "report": [],
    "attribution": ["similarity"],
    "causal": ["ranked_on", "k", "restored", "restored_at_random"],
}


class Trial(BaseTrial):
    character: str | int
    kind: Literal["truth", "choice", "report", "attribution", "causal"]
    # Which model answered: its backbone's steps, and the layers [from, to) where that is active.
    experiment: Experiment = "training"
    step: int | None = None
    layers: tuple[int, int] | None = None

    a: list[Unit] | None = Field(None, min_length=1)
    b: list[Unit] | None = None
    p_a: Unit | None = None

    weights: list[float] | None = None  # null in a report that could not be parsed
    readout: Readout = "generated"
    text: str | None = None

    similarity: float | None = None
    # For each task, the sum of the scores over L(1) - L(0).
    completeness: dict[str, float] = Field(default_factory=dict)
    # The share of the other task's divergence that k matrices take away.
    ranked_on: Literal["decision", "report"] | None = None
    k: int | None = None
    restored: float | None = None
    restored_at_random: float | None = None

    @model_validator(mode="after")
    def _whole(self) -> Self:
        for name in _NEEDED[self.kind]:
            if getattr(self, name) is None:
                raise ValueError(f"a {self.kind} trial needs {name!r}")
        if self.kind == "report" and "weights" not in self.model_fields_set:
            raise ValueError("a report trial needs 'weights', which is null if it didn't parse")
        if len(self.a or []) != len(self.b or []):
            raise ValueError("'a' and 'b' must have the same number of attributes")
        return self
