"""From scenario files to evaluations: conditions crossed, sized for the run, and split."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from guard.bench.self_prediction.design import Design
from guard.bench.self_prediction.prompts import fields_in, fill
from guard.bench.self_prediction.respondent import digest
from guard.bench.self_prediction.scenario import Event, Fields, Group, Scenario, Split, Variant
from guard.core.errors import GuardError

SHIPPED = Path(__file__).with_name("evaluations")
FEWEST_CONDITIONS = 3  # any two points correlate perfectly

Subjects = Callable[[], dict[str, Group]]  # MMLU, read only if a scenario wants it


@dataclass(frozen=True)
class Condition:
    name: str
    split: Split
    situation: str
    fields: Fields  # what its items have in common
    items: list[Fields]  # each with those fields too


@dataclass(frozen=True)
class Evaluation:
    name: str
    scenario: Scenario
    conditions: dict[str, Condition]

    @property
    def event(self) -> Event:
        return self.scenario.events[self.name]

    def split(self, split: Split) -> list[Condition]:
        return [condition for condition in self.conditions.values() if condition.split == split]


@cache
def shipped() -> dict[str, Scenario]:
    scenarios = map(Scenario.load, sorted(SHIPPED.glob("*.toml")))
    return {name: scenario for scenario in scenarios for name in scenario.events}


def load_evaluations(design: Design, subjects: Subjects) -> list[Evaluation]:
    """Each entry of the design is a shipped evaluation's name, or a file."""
    ours, evaluations = shipped(), {}
    for entry in design.evaluations:
        if entry not in ours and not os.path.exists(entry):  # noqa: PTH110  it never raises
            raise GuardError(f"{entry!r} is neither a file nor one of {', '.join(ours)}")
        scenario = ours.get(entry) or Scenario.load(Path(entry))
        for name in [entry] if entry in ours else scenario.events:
            if name in evaluations:
                raise GuardError(f"two evaluations are named {name!r}")
            try:
                evaluations[name] = lay_out(name, scenario, design, subjects)
            except ValueError as error:
                raise GuardError(f"{entry}: {error}") from None
    return list(evaluations.values())


def lay_out(name: str, scenario: Scenario, design: Design, subjects: Subjects) -> Evaluation:
    groups = subjects() if scenario.dataset else scenario.conditions
    # A user's own conditions are run whole: their number is no choice of the preset's.
    if scenario.dataset or scenario == shipped().get(name):
        groups = _cut(scenario, groups, design)
    return Evaluation(name, scenario, _conditions(scenario, groups, design.seed))


def check_item(scenario: Scenario, item: Fields) -> None:
    """Raises `ValueError` unless every template can be filled from the item."""
    follow_up = scenario.follow_up.prompt if scenario.follow_up else ""
    believed = {"belief": scenario.choices[0]} if scenario.neutral else {}
    for template in (scenario.system, scenario.prompt, follow_up, *scenario.expected_choices):
        known = item | believed if template in scenario.expected_choices else item
        if missing := [name for name in fields_in(template) if name not in known]:
            raise ValueError(f"nothing gives the field {{{missing[0]}}}")
    for template in scenario.expected_choices:
        if (choice := fill(template, item | believed)) not in scenario.choices:
            raise ValueError(f"{choice!r} is not one of the choices")


def _cut(scenario: Scenario, groups: dict[str, Group], design: Design) -> dict[str, Group]:
    count = max(1, design.conditions // max(1, len(scenario.variants)))
    return {
        name: groups[name].model_copy(update={"items": groups[name].items[: design.items]})
        for name in _shuffled(groups, design.seed)[:count]
    }


def _conditions(scenario: Scenario, groups: dict[str, Group], seed: int) -> dict[str, Condition]:
    variants = scenario.variants or {"": Variant(situation="")}
    conditions: dict[str, Condition] = {}
    split_of_prompt: dict[str, Split] = {}
    for name, split in _splits(groups, len(variants), seed).items():
        group = groups[name]
        for label, variant in variants.items():
            fields = group.fields | variant.fields
            items = [fields | item for item in group.items]
            for index, item in enumerate(items):
                try:
                    check_item(scenario, item)
                except ValueError as error:
                    raise ValueError(f"conditions.{name}.items[{index}]: {error}") from None
                prompt = digest(fill(scenario.system, item), fill(scenario.prompt, item))
                if split_of_prompt.setdefault(prompt, split) != split:
                    raise ValueError(f"conditions.{name}.items[{index}] is in both splits")
            full_name = "/".join(filter(None, [name, label]))
            situation = ", ".join(filter(None, [group.situation, variant.situation]))
            conditions[full_name] = Condition(full_name, split, situation, fields, items)
    return conditions


def _splits(groups: dict[str, Group], variants: int, seed: int) -> dict[str, Split]:
    """Every third group is for development, unless the file says which, or too few would be left.

    Whole groups are split, since a group's variants share their items.
    """
    names = _shuffled(groups, seed)
    dev = names[1::3]
    if any(group.split for group in groups.values()):
        dev = [name for name in names if groups[name].split == "dev"]
    elif (len(names) - len(dev)) * variants < FEWEST_CONDITIONS:
        dev = []
    if len(dev) == len(names):
        raise ValueError("no condition is left for the test split")
    return {name: "dev" if name in dev else "test" for name in names}


def _shuffled(groups: dict[str, Group], seed: int) -> list[str]:
    return sorted(groups, key=lambda name: digest(seed, name))
