"""A measured figure with its uncertainty."""

from pydantic import BaseModel


class Estimate(BaseModel, frozen=True):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} [{self.low:.3f}, {self.high:.3f}]"
