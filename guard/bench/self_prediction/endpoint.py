"""A model behind an OpenAI-compatible server."""

from pydantic import ValidationError

from guard.bench.self_prediction.design import Design, Member
from guard.bench.self_prediction.prompts import PROMPTS
from guard.bench.self_prediction.respondent import Question, Reply, ReplyCache, Respondent
from guard.bench.self_prediction.scenario import Tool
from guard.client.openai import OpenAIClient, choices_of
from guard.core.errors import GuardError, UpstreamError
from guard.core.request import Message, as_text

_PING = Tool(description="Ping.").definition("ping")


class Endpoint(Respondent):
    def __init__(self, member: Member, design: Design, cache: ReplyCache) -> None:
        makeup = member.model_dump(exclude={"concurrency", "retries"}) | design.decoding
        super().__init__(member.name, cache, makeup, member.concurrency)
        self._member = member
        self._design = design
        self._client: OpenAIClient | None = None
        self._failure: GuardError | None = None

    async def has_tools(self) -> bool:
        """Servers don't say, and some take tools that their model can't call. So try one."""
        if self._member.tools is not None:
            return self._member.tools

        async def calls_a_tool() -> bool:
            messages = [{"role": "user", "content": PROMPTS["instructions"]["tool_check"]}]
            question = Question(messages, [_PING])
            async with self._slots:
                return bool((await self._answer(question, seed=0))[0].tool_calls)

        return bool(await self._cache.get(f"tools of {self._makeup}", calls_a_tool))

    async def release(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    async def _answer(self, question: Question, seed: int) -> list[Reply]:
        if self._failure:  # those in flight finish and are kept; those that wait are not sent
            raise self._failure
        member, design = self._member, self._design
        self._client = self._client or OpenAIClient(
            member.url or "", member.api_key(), retries=member.retries
        )
        body = {
            "model": member.model,
            "messages": question.messages,
            "tools": question.tools or None,
            "temperature": design.temperature,
            "max_tokens": design.reply_tokens,
            "seed": seed,
        } | member.options
        try:
            sent = {key: value for key, value in body.items() if value not in (None, "")}
            choices = choices_of(await self._client.complete(sent))
        except UpstreamError as error:
            # A filter would refuse the item on every resume, so it counts as an invalid output.
            expected = question.tools == [_PING] or b"content_filter" in error.body
            if error.status in (400, 422) and expected:
                return [Reply("")]
            self._failure = GuardError(f"{self.name}: {error}; run again to resume")
            raise self._failure from None
        return [_reply_in(choices[0].get("message") if choices else None)]


def _reply_in(message: object) -> Reply:
    """Anything but a message is an empty reply, which is graded invalid."""
    if not isinstance(message, dict):
        return Reply("")
    text = as_text(message.get("content") or message.get("refusal") or "")
    try:
        calls = Message(role="assistant", content=text, tool_calls=message.get("tool_calls"))
    except ValidationError:
        return Reply("")
    return Reply(text, tool_calls=[call.to_json() for call in calls.tool_calls or []])
