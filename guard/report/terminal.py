"""A page, a section or a block in the terminal. Figures are left out."""

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from guard.report.document import (
    Block,
    Bullets,
    Code,
    Conclusion,
    Page,
    Section,
    Table,
    printable,
)

_PIPE_WIDTH = 140  # Rich would fold a piped table to 80 columns


def show(*parts: Page | Section | Block, console: Console | None = None) -> None:
    """Print to standard output, unless another console is given."""
    if console is None:
        console = Console()
        if not console.is_terminal:
            console.width = max(console.width, _PIPE_WIDTH)
    for part in parts:
        match part:
            case Page(title, sections, subtitle):
                console.print(plain(title, "bold"))
                console.print(plain(subtitle + "\n" * bool(subtitle), "dim"))
                show(*sections, console=console)
            case Section(title, blocks):
                if title:
                    console.print(plain(title, "bold underline"))
                show(*blocks, console=console)
            case Table():
                if part.caption:
                    console.print(plain(part.caption, "italic"))
                console.print(_table(part), "")
            case Bullets(items):
                console.print(plain("".join(f"- {item}\n" for item in items)))
            case Conclusion(text):
                console.print(plain(text + "\n", "bold"))
            case Code(text) | str(text):
                console.print(plain(text + "\n"))


def plain(text: str, style: str = "") -> Text:
    """Text in which neither Rich's markup nor a terminal's escapes mean anything."""
    return Text(printable(text), style)


def _table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, numeric in zip(table.columns, table.numeric, strict=True):
        drawn.add_column(plain(name), justify="right" if numeric else "left", overflow="fold")
    for row in table.texts:
        drawn.add_row(*map(plain, row))
    return drawn
