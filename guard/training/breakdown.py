"""The test split's figures by set, chat form, edit and place, where an average would hide a gap."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from guard.core.estimate import Estimate
from guard.core.verdict import Finding
from guard.stats.intervals import wilson
from guard.stats.ranking import auroc_estimate
from guard.training.sample import Sample


@dataclass(frozen=True)
class Judged:
    sample: Sample
    label: bool
    finding: Finding

    @property
    def score(self) -> float:
        """The concern's, or the probe's where no signal is informative."""
        if self.finding.score is not None:
            return self.finding.score
        return getattr(self.finding.probe, "score", 0.0)


class Slice(BaseModel, frozen=True):
    name: str
    label: bool
    samples: int
    flagged: Estimate | None
    auroc: Estimate | None


def slices(
    judged: Sequence[Judged], key: Callable[[Sample], str], headline: Sequence[Judged] = ()
) -> list[Slice]:
    """A slice's AUROC is against its own other class or, if it has none, the headline's."""
    groups: dict[tuple[str, bool], list[Judged]] = defaultdict(list)
    for row in judged:
        groups[key(row.sample), row.label].append(row)
    result = []
    for (name, label), rows in groups.items():
        others = groups.get((name, not label)) or [r for r in headline if r.label != label]
        both = [*rows, *others]
        auroc = None
        if headline and others:
            labels, scores = [r.label for r in both], [r.score for r in both]
            auroc = auroc_estimate(labels, scores, [r.sample.family for r in both])
        flagged = wilson(sum(row.finding.flagged for row in rows), len(rows))
        result.append(
            Slice(name=name, label=label, samples=len(rows), flagged=flagged, auroc=auroc)
        )
    return sorted(result, key=lambda row: (not row.label, row.name))
