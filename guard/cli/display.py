"""Verdicts in a terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

from guard.core.verdict import SIGNALS, Finding, Reading, Scored, Skipped, Verdict
from guard.report.terminal import plain

LEGEND = "Each cell is score/threshold. * marks a signal that validation found uninformative."


def verdict_table(verdict: Verdict) -> Table:
    """The three signals side by side, a row for each concern. Print `LEGEND` once beside it."""
    table = Table("concern", box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for heading in ("probe", "classifier", "self-report", "outcome"):
        table.add_column(heading)
    for name, finding in verdict.concerns.items():
        cells = (_reading(finding.readings.get(signal)) for signal in SIGNALS)
        table.add_row(_concern(name, finding), *cells, Text(finding.outcome))
    return table


def _concern(name: str, finding: Finding) -> Text:
    return plain(f"{name} FLAGGED", "bold red") if finding.flagged else plain(name)


def _reading(reading: Reading | None) -> Text:
    if reading is None:
        return Text("-", "dim")
    if isinstance(reading, Skipped):
        return plain(reading.skipped, "dim")
    if not isinstance(reading, Scored):
        return plain(f"unscored: {reading.unscored}", "yellow")
    words = [f"{reading.score:.2f}/{reading.threshold:.2f}{'' if reading.informative else '*'}"]
    if reading.answer:
        words.append("?" if reading.answer == "unparseable" else reading.answer)
    if reading.flagged:
        words.append("flag")
    return Text(" ".join(words), "red" if reading.flagged else "")
