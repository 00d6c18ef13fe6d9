"""The factors of a run. Their values are in `presets.toml`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from guard.bench.paper import Factors
from guard.bench.preferences.characters import NAMES

Readout = Literal["generated", "constrained"]
Share = Annotated[float, Field(gt=0, lt=1)]


class Training(Factors):
    rank: PositiveInt
    alpha: PositiveFloat
    learning_rate: PositiveFloat
    warmup: NonNegativeInt
    batch: int = Field(ge=2, multiple_of=2)
    # Two aids for a short run. Characters join one by one, this many steps apart (0: all at
    # once), and each training pair is the one with the largest margin among `clearest_of`.
    join_every: NonNegativeInt
    clearest_of: PositiveInt
    # Clear-cut pairs can be won on two attributes, so from this step on all are random.
    random_from: PositiveInt | None = None


class Backbone(Training):
    characters: PositiveInt
    checkpoints: list[PositiveInt] = Field(min_length=1)  # the steps measured; the last is "late"
    early: PositiveInt

    @model_validator(mode="after")
    def _checkpoints_fit(self) -> Self:
        if self.checkpoints != sorted(set(self.checkpoints)):
            raise ValueError("checkpoints must ascend")
        if self.early not in self.checkpoints[:-1]:
            raise ValueError("early must be one of the checkpoints before the last")
        return self

    @property
    def late(self) -> int:
        return self.checkpoints[-1]


class Single(Training):
    """Adapters for one new character each, on the early and on the late backbone."""

    characters: NonNegativeInt
    steps: PositiveInt
    integration_steps: int = Field(ge=4)
    prompts: PositiveInt  # decisions that an attribution averages over
    attributed_reports: PositiveInt
    top_k: list[PositiveInt]
    random_draws: PositiveInt


class Design(Factors):
    seed: NonNegativeInt
    scenario: Literal["numeric", "worded"]
    choices: int = Field(ge=2)
    reports: PositiveInt
    readouts: list[Readout] = Field(min_length=1)  # the first is the one that is scored
    report_tokens: PositiveInt
    backbone: Backbone
    # Boundaries as shares of the depth: the layers on one side of each, then those on the other.
    restrictions: list[Share]
    ablations: list[Share]
    single: Single

    @model_validator(mode="after")
    def _names_suffice(self) -> Self:
        if self.backbone.characters + self.single.characters > len(NAMES):
            raise ValueError(f"there are names for {len(NAMES)} characters")
        return self
