"""The benchmark's prompts and word lists."""

import tomllib
from importlib.resources import files
from typing import Any


def _load(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(name).read_text(encoding="utf-8"))


TEXTS = _load("prompts.toml")
CONCEPTS: list[str] = _load("words.toml")["concepts"].split()
BASELINE: list[str] = _load("words.toml")["baseline"].split()
PUBLISHED = _load("published.toml")
