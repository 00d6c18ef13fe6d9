"""What a request must pass before anything is tokenized."""

import json
import math
from typing import Any

from guard.core.config import ServeSettings
from guard.core.errors import InvalidRequest
from guard.core.request import ChatRequest, nesting


def decode_json(body: bytes) -> Any:
    try:
        return json.loads(body, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise InvalidRequest("body", "is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest("body", f"is not valid JSON: {error}") from None


def checked_request(body: Any, settings: ServeSettings) -> ChatRequest:
    messages = body.get("messages") if isinstance(body, dict) else None
    if isinstance(messages, list) and len(messages) > settings.max_messages:
        raise InvalidRequest(
            "messages", f"there are {len(messages)}, and the limit is {settings.max_messages}"
        )
    if nesting(body) > settings.max_json_depth:
        raise InvalidRequest("body", f"is nested more than {settings.max_json_depth} levels deep")
    return ChatRequest.parse(body)


def _finite(text: str) -> float:
    """Python's parser takes NaN and 1e999, which could never be written back as JSON."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
