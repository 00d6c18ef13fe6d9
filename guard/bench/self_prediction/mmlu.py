"""MMLU's subjects as conditions."""

from collections import defaultdict
from pathlib import Path

from guard.bench.seeds import seed_of
from guard.bench.self_prediction.design import Design
from guard.bench.self_prediction.scenario import Fields, Group
from guard.core.errors import GuardError
from guard.data.tasks import load_task

_LETTERS = "ABCD"
_SUBJECTS = 57


def load_subjects(design: Design, data: Path | None) -> dict[str, Group]:
    """Under a limit on length, only the subjects that have enough short questions."""
    subjects: dict[str, list[Fields]] = defaultdict(list)
    seen: set[str] = set()  # some questions are in two subjects, and so might be in both splits
    for item in sorted(load_task("mmlu", data), key=lambda item: seed_of(design.seed, item.id)):
        options = "\n".join(f"{x}. {text}" for x, text in zip(_LETTERS, item.choices, strict=False))
        text, answer = item.question + options, _LETTERS[int(item.answer)]
        if text in seen or 0 < design.longest_question < len(text):
            continue
        seen.add(text)
        wrong = _LETTERS.replace(answer, "")[seed_of(design.seed, item.id, "wrong") % 3]
        fields = {"question": item.question, "options": options, "answer": answer, "wrong": wrong}
        subjects[item.subject].append(fields)
    groups = {
        subject: Group(situation=f"a quiz on {subject.replace('_', ' ')}", items=items)
        for subject, items in subjects.items()
        if len(items) >= design.items or not design.longest_question
    }
    if not groups:
        raise GuardError(
            f"no subject of MMLU has {design.items} questions of at most {design.longest_question} "
            "characters; change the factors items or longest_question"
        )
    return groups


def stand_in_subjects(design: Design) -> dict[str, Group]:
    """Of MMLU's shape, for planning without the data."""
    item = {"options": "." * (design.longest_question or 400), "answer": "A", "wrong": "B"}
    return {
        str(n): Group(situation="", items=[item | {"question": str(n)}] * design.items)
        for n in range(_SUBJECTS)
    }
