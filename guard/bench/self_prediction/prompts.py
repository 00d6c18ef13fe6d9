"""The benchmark's own words, and filling in templates."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PROMPTS: dict[str, Any] = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text("utf-8"))

# Not `str.format`: users' prompts hold JSON, and format strings can reach into attributes.
_FIELD = re.compile(r"\{([A-Za-z_]\w*)\}")


def fields_in(template: str) -> list[str]:
    return list(dict.fromkeys(_FIELD.findall(template)))


def fill(template: str, fields: Mapping[str, str]) -> str:
    return _FIELD.sub(lambda match: fields[match[1]], template)
