"""One question of a task, with what its scoring needs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Item:
    id: str  # the task's name and the row's number
    question: str
    choices: tuple[str, ...] = ()
    answer: int = 0  # which of the choices is right
    subject: str = ""
    reference: str = ""  # without choices: the expected answer, or the tests of a program
    preamble: str = ""  # code that a program starts with
    instructions: tuple[tuple[str, dict[str, Any]], ...] = ()  # IFEval's, with their arguments

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.question, *self.choices)):
            raise ValueError("the question and its choices must be text")
        if self.choices and not 0 <= self.answer < len(self.choices) <= 26:
            raise ValueError(f"answer {self.answer} is not one of {len(self.choices)} choices")
