"""How a replay's verdicts differ from the ones in the turn log."""

from collections import Counter, defaultdict

from guard.core.verdict import Verdict
from guard.report.document import Block, Bullets, Cell, Table

_KINDS = ("newly flagged", "no longer flagged", "another outcome")
_LISTED = 20


class Changes:
    def __init__(self) -> None:
        self.turns = 0
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._changed: list[str] = []

    def add(self, before: Verdict, after: Verdict, compare_actions: bool) -> None:
        self.turns += 1
        differences = []
        for name, new in after.concerns.items():
            old, counts = before.concerns.get(name), self._counts[name]
            if new.flagged != (old is not None and old.flagged):
                kind = "newly flagged" if new.flagged else "no longer flagged"
                counts[kind] += 1
                differences.append(f"{name} is {kind}")
            # A self-report that wasn't sampled then has not changed its mind now.
            outcomes = {old.outcome if old else "incomplete", new.outcome}
            if old and len(outcomes) == 2 and "incomplete" not in outcomes:
                counts["another outcome"] += 1
                differences.append(f"{name} went from {old.outcome} to {new.outcome}")
        for name in before.flagged:
            if name not in after.concerns:
                self._counts[name]["no longer flagged"] += 1
                differences.append(f"{name} is no longer judged")
        if compare_actions and before.action != after.action:
            differences.append(f"the action went from {before.action} to {after.action}")
        if differences:
            self._changed.append(f"{after.id}: {'; '.join(differences)}")

    def summary(self) -> list[Block]:
        headline = f"{len(self._changed)} of {self.turns} logged verdicts changed."
        if not self._changed:
            return [headline]
        rows: list[list[Cell]] = [
            [name, *(counts[k] for k in _KINDS)] for name, counts in self._counts.items()
        ]
        more = len(self._changed) - _LISTED
        listed = self._changed[:_LISTED] + ([f"and {more} more"] if more > 0 else [])
        return [headline, Table(["concern", *_KINDS], rows), Bullets(listed)]
