"""What a report is made of, apart from how it is shown."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from guard.core.estimate import Estimate

Cell = str | int | float | bool | Estimate | None

# Control characters but tab and newline, marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""

    @property
    def texts(self) -> list[list[str]]:
        return [[cell_text(cell) for cell in row] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds figures alone, and so is aligned to the right."""
        return [
            not any(isinstance(row[column], str | bool) for row in self.rows)
            for column in range(len(self.columns))
        ]


@dataclass(frozen=True)
class Figure:
    """Made by the functions in `plots`."""

    caption: str
    png: bytes


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Conclusion:
    """A paragraph that stands out."""

    text: str


@dataclass(frozen=True)
class Code:
    """A command or a transcript, with its line breaks kept."""

    text: str


Block = str | Table | Figure | Bullets | Conclusion | Code  # a string is a paragraph


@dataclass(frozen=True)
class Section:
    title: str  # may be empty, for an opening
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    title: str
    sections: Sequence[Section]
    subtitle: str = ""


def printable(text: str) -> str:
    """The text with whatever could steer a terminal written out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def cell_text(cell: Cell) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "n/a"
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    return f"{cell:.3f}" if isinstance(cell, float) else printable(str(cell))
