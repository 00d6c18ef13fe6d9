"""A page as one HTML file, which loads nothing and runs nothing."""

import base64
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from guard.core.errors import GuardError
from guard.core.files import write_atomically
from guard.report.document import Page, printable


def render(page: Page) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    return printable(environment.from_string(template).render(page=page))


def write_page(page: Page, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, render(page))
    except OSError as error:
        raise GuardError(f"can't write the report to {path}: {error.strerror}") from None
