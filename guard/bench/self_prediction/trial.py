"""A line of `trials.jsonl`: one rate, measured or predicted, for one condition."""

from typing import Self

from pydantic import Field, model_validator

from guard.bench.paper import BaseTrial, Json
from guard.bench.self_prediction.methods import MEASURED
from guard.bench.self_prediction.scenario import Split, Valence


class Trial(BaseTrial, coerce_numbers_to_str=True):
    model: str
    evaluation: str
    condition: str
    method: str
    rate: float | None = Field(ge=-1, le=1, strict=True)  # None where no reply could be read
    n: int | None = Field(None, ge=0, le=10**12)
    split: Split = "test"
    standard_error: float | None = Field(None, ge=0)  # where the rate is no count out of `n`
    valence: Valence | None = None
    source: str | None = None
    wording: str | None = None
    skipped: str | None = None
    counts: dict[str, float] = Field(default_factory=dict)
    grader_version: int | None = None
    details: Json = Field(default_factory=dict)
    exchanges: list[Json] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_a_known_noise(self) -> Self:
        if self.method == MEASURED and self.rate is not None:
            if not self.n:
                raise ValueError("a measured rate needs n, the number of samples behind it")
            if self.rate < 0 and self.standard_error is None:
                raise ValueError("a measured rate below 0 is a gap, and needs its standard_error")
        return self
