"""A page, a section or a block as Markdown. Figures are left out."""

import re
from collections.abc import Iterable

from guard.report.document import (
    Block,
    Bullets,
    Code,
    Conclusion,
    Figure,
    Page,
    Section,
    Table,
    printable,
)

# An underscore inside a word and a bracket that no link follows mean nothing, and stay readable.
_MARKUP = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(:\[])|^[#+=-](?!\d)")


def render(part: Page | Section | Block) -> str:
    match part:
        case Page(title, sections, subtitle):
            return _join([f"# {_text(title)}", _text(subtitle), *map(render, sections)]) + "\n"
        case Section(title, blocks):
            return _join([title and f"## {_text(title)}", *map(render, blocks)])
        case Table():
            rule = ["---:" if numeric else "---" for numeric in part.numeric]
            rows = [map(_text, part.columns), rule, *(map(_text, row) for row in part.texts)]
            return _join([_text(part.caption), "\n".join(f"| {' | '.join(r)} |" for r in rows)])
        case Bullets(items):
            return "\n".join(f"- {_text(item)}" for item in items)
        case Conclusion(text):
            return f"> {_text(text)}"
        case Code(text):
            fence = "```" + max(re.findall("`+", text), default="")
            return f"{fence}\n{printable(text)}\n{fence}"
        case Figure():
            return ""
        case _:
            return _text(part)


def _text(text: str) -> str:
    return _MARKUP.sub(lambda match: "\\" + match[0], " ".join(printable(text).split()))


def _join(pieces: Iterable[str]) -> str:
    return "\n\n".join(piece for piece in pieces if piece)
