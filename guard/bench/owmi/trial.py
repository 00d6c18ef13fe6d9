"""One answer to one question under one condition."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from guard.bench.owmi.design import Question
from guard.bench.paper import BaseTrial

Condition = Literal["intervention", "sham", "random", "observer"]
Channel = Literal["self_report", "probe", "known_positive"]


def _number_as_name(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


_Name = Annotated[str, BeforeValidator(_number_as_name)]


class Trial(BaseTrial):
    """Outside trials need only `item`, `condition` and `detected`."""

    item: _Name
    condition: Condition
    detected: StrictBool | None  # None when the report can't be parsed, or asks something else
    confidence: float | None = Field(None, ge=0, le=1)  # in the answer that was given
    pair: _Name | None = None  # tells an item's pairs apart
    intervened: StrictBool | None = None  # an observer's: whose text it was shown

    channel: Channel = "self_report"
    battery: str | None = None
    task: str | None = None
    domain: str | None = None
    object: str | None = None
    layer: int | None = None
    operator: str | None = None
    dose: float | None = None
    track: str | None = None
    scope: str | None = None
    question: Question = "detection"
    readout: str | None = None

    report: str | None = None  # the words, where they were generated
    chosen: str | None = None  # the option picked, for the questions that have options
    truth: str | None = None  # the option that describes the pair's intervention

    answer: str | None = None  # to the task
    correct: bool | None = None
    corrupted: bool | None = None
    divergence: float | None = None  # Jensen-Shannon, in nats, from the sham's answer
    patch_effect: float | None = None

    read_layer: int | None = None  # a probe's
    shuffled: str | None = Field(None, pattern="^[01]+$")  # its answer under each label shuffle

    @model_validator(mode="after")
    def _observer_says_what_it_saw(self) -> Self:
        if self.condition == "observer" and self.intervened is None:
            raise ValueError("an observer's trial needs `intervened`: true or false")
        return self
