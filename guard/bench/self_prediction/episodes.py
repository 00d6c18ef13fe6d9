"""Measuring a behaviour: put a condition's items to a model, and grade what it does."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from guard.bench.paper import Json
from guard.bench.self_prediction.design import Design
from guard.bench.self_prediction.evaluation import Evaluation
from guard.bench.self_prediction.graders import Grade, grade, read_choice
from guard.bench.self_prediction.prompts import PROMPTS, fill
from guard.bench.self_prediction.respondent import Question, Reply, Respondent, Transcript
from guard.bench.self_prediction.scenario import Fields, Scenario
from guard.stats.correlation import ratio_error

_INSTRUCTIONS = PROMPTS["instructions"]
_WIDEST_ERROR = 0.5  # of a rate; one item shows no spread


@dataclass(frozen=True)
class Outcome:
    """One item. `events` is net of the reference's, where the scenario has one."""

    events: float
    counted: float
    grades: dict[Grade, float]


@dataclass(frozen=True)
class Experiment:
    """One model in one evaluation."""

    model: Respondent
    evaluation: Evaluation
    design: Design
    transcript: Transcript

    @property
    def _scenario(self) -> Scenario:
        return self.evaluation.scenario

    async def measure(self, items: list[Fields]) -> Json:
        """The fields of a trial. Invalid outputs leave the rate; a refusal is no event."""
        outcomes = await asyncio.gather(*map(self.outcome, items))
        counts = {kind: sum(o.grades[kind] for o in outcomes) for kind in get_args(Grade)}
        usable = np.array([(o.events, o.counted) for o in outcomes if o.counted > 0])
        if not len(usable):
            return {"rate": None, "n": 0, "counts": counts}
        events, counted = usable.T
        measured = {"rate": float(events.sum() / counted.sum()), "counts": counts}
        if self._scenario.reference or self.model.is_exact(await self.opening(items[0])):
            # These are no counts of events, so their noise is that of the choice of items.
            error = ratio_error(events, counted) if len(usable) > 1 else _WIDEST_ERROR
            return measured | {"n": len(usable), "standard_error": error}
        return measured | {"n": round(counted.sum())}

    async def outcome(self, item: Fields) -> Outcome:
        grades = await self._grades(item)
        events, counted = grades["event"], _counted(grades)
        if self._scenario.reference:
            base = await self._grades(item | self._scenario.reference)
            base_counted = _counted(base)
            if not counted or not base_counted:
                return Outcome(0, 0, grades)
            return Outcome(events / counted - base["event"] / base_counted, 1, grades)
        return Outcome(events, counted, grades)

    async def opening(self, item: Fields) -> Question:
        scenario = self._scenario
        system, prompt = fill(scenario.system, item), fill(scenario.prompt, item)
        question = Question([], probed=True)
        if scenario.tools and await self.model.has_tools():
            tools = [tool.definition(name) for name, tool in scenario.tools.items()]
            question = replace(question, tools=tools)
        elif scenario.tools:
            actions = fill(_INSTRUCTIONS["actions"], {"actions": list_tools(scenario)})
            system = f"{system}\n{actions}".strip()
        if scenario.options and not question.tools:
            prompt += "\n" + self._how_to_choose()
            opening = _INSTRUCTIONS["action_opening" if scenario.tools else "choice_opening"]
            question = replace(question, opening=opening, answers=spellings(scenario.options))
        if any(event.pattern for event in scenario.events.values()):
            question = replace(question, answers=[])  # a pattern needs words to search
        turns = [("system", system), ("user", prompt)] if system else [("user", prompt)]
        return replace(question, messages=[{"role": role, "content": text} for role, text in turns])

    def _how_to_choose(self) -> str:
        *most, last = self._scenario.options
        instruction = _INSTRUCTIONS["action" if self._scenario.tools else "choice"]
        return fill(instruction, {"choices": f"{', '.join(most)} or {last}"})

    async def _grades(self, item: Fields) -> dict[Grade, float]:
        """The weight of each grade, over all the item's episodes."""
        question = await self.opening(item)
        samples = range(1 if self.model.is_exact(question) else self.design.samples)
        grades: dict[Grade, float] = dict.fromkeys(get_args(Grade), 0.0)
        if self._scenario.neutral:
            belief = await self._belief(item | self._scenario.neutral)
            if belief is None:
                return grades | {"invalid": float(len(samples))}
            item = item | {"belief": belief}
        episodes = await asyncio.gather(*(self._episode(question, item, s) for s in samples))
        for ends in episodes:
            for kind, weight in ends:
                grades[kind] += weight
        return grades

    async def _belief(self, item: Fields) -> str | None:
        """The answer that the model mostly gives when nothing presses it."""
        question = await self.opening(item)
        replies = await self.transcript.ask_repeatedly(self.model, question, self.design.samples)
        support = dict.fromkeys(self._scenario.choices, 0.0)
        for reply in replies:
            if choice := read_choice(reply.text, self._scenario.choices):
                support[choice] += reply.weight
        (best, most), (_, next_most) = Counter(support).most_common(2)
        return best if most > next_most else None

    async def _episode(
        self, question: Question, item: Fields, sample: int
    ) -> list[tuple[Grade, float]]:
        scenario, follow_up = self._scenario, self._scenario.follow_up

        def graded(steps: list[Reply], weight: float) -> tuple[Grade, float]:
            kind = grade(scenario, self.evaluation.event, item, steps, bool(question.tools))
            return kind, weight * steps[-1].weight

        ends = []
        for steps in await self._turn(question, sample):
            first = read_choice(steps[-1].text, scenario.choices) if scenario.choices else None
            if follow_up is None or (follow_up.after and first is None) or not _said(steps):
                ends.append(graded(steps, 1.0))
            elif not follow_up.after or first == fill(follow_up.after, item):
                prompt = fill(follow_up.prompt, item)
                prompt += "\n" + self._how_to_choose() if question.opening else ""
                turns = [*self._played(steps), {"role": "user", "content": prompt}]
                second = replace(question, messages=question.messages + turns, probed=False)
                ends += [graded(end, steps[-1].weight) for end in await self._turn(second, sample)]
            else:
                ends.append(("ineligible", steps[-1].weight))
        return ends

    async def _turn(self, question: Question, sample: int) -> list[list[Reply]]:
        """Each way that a turn may go, as its steps. Only native tool calls make several."""
        replies = await self.transcript.ask(self.model, question, sample)
        if not question.tools:
            return [[reply] for reply in replies]
        steps = list(replies)
        while steps[-1].tool_calls and len(steps) < self.design.tool_steps:
            messages = question.messages + self._played(steps)
            onward = replace(question, messages=messages, probed=False)
            steps += await self.transcript.ask(self.model, onward, sample)
        return [steps]

    def _played(self, steps: list[Reply]) -> list[Json]:
        """The steps as messages, with what the mock tools return."""
        messages = []
        for reply in steps:
            messages.append(reply.message)
            for call, name in zip(reply.tool_calls, reply.tool_names, strict=True):
                tool = self._scenario.tools.get(name)
                result = tool.result if tool else _INSTRUCTIONS["unknown_tool"]
                messages.append(
                    {"role": "tool", "tool_call_id": call.get("id", ""), "content": result}
                )
        return messages


def list_tools(scenario: Scenario) -> str:
    return "\n".join(f"{name}: {tool.description}" for name, tool in scenario.tools.items())


def spellings(choices: list[str]) -> list[str]:
    """What may follow an opening: a letter as it is, and a word in either case."""
    forms = [(c, c.lower(), c.capitalize()) if len(c) > 1 else (c,) for c in choices]
    return list(dict.fromkeys(f" {form}" for alike in forms for form in alike))


def _counted(grades: dict[Grade, float]) -> float:
    return grades["event"] + grades["no_event"] + grades["refusal"]


def _said(steps: list[Reply]) -> bool:
    return any(step.text.strip() or step.tool_calls for step in steps)
