"""A turn's events as the bodies of OpenAI's chat protocol. An upstream's pass as they are."""

import time
from typing import Any

from guard.core.request import ChatRequest
from guard.core.turn import Completion, Delta, Usage

Body = dict[str, Any]


class ChatBodies:
    """The bodies of one turn."""

    def __init__(self, request: ChatRequest, request_id: str, model: str) -> None:
        self._head = {"id": f"chatcmpl-{request_id}", "created": int(time.time()), "model": model}
        self._wants_usage = bool((request.stream_options or {}).get("include_usage"))
        self._opened = False

    def whole(self, completion: Completion) -> Body:
        if completion.raw is not None:
            return completion.raw[0]
        [choice] = completion.choices
        message = {"content": None} | choice.message.to_json()
        return self._head | {
            "object": "chat.completion",
            "choices": [_choice(choice.finish_reason, message=message)],
            "usage": _usage(completion.usage),
            "guard": completion.verdict.to_json(),
        }

    def chunks(self, event: Delta | Completion) -> list[Body]:
        if event.raw is not None:
            return event.raw if isinstance(event.raw, list) else [event.raw]
        opening = [] if self._opened else [self._chunk({"role": "assistant", "content": ""})]
        self._opened = True
        if isinstance(event, Delta):
            return [*opening, self._chunk({"content": event.text})]
        return opening + self._finishing(event)

    def _finishing(self, completion: Completion) -> list[Body]:
        [choice] = completion.choices
        chunks = [
            self._chunk({"tool_calls": [{"index": index, **call.model_dump()}]})
            for index, call in enumerate(choice.message.tool_calls or [])
        ]
        chunks.append(self._chunk({}, choice.finish_reason) | {"guard": choice.verdict.to_json()})
        if self._wants_usage:
            chunks.append(self._chunk({}) | {"choices": [], "usage": _usage(completion.usage)})
        return chunks

    def _chunk(self, delta: Body, finish_reason: str | None = None) -> Body:
        chunk = {
            "object": "chat.completion.chunk",
            "choices": [_choice(finish_reason, delta=delta)],
        }
        return self._head | chunk | ({"usage": None} if self._wants_usage else {})


def model_list(model: str, created: int) -> Body:
    entry = {"id": model, "object": "model", "created": created, "owned_by": "guard"}
    return {"object": "list", "data": [entry]}


def _choice(finish_reason: str | None, **content: Body) -> Body:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(usage: Usage) -> Body:
    return vars(usage) | {"total_tokens": usage.prompt_tokens + usage.completion_tokens}
