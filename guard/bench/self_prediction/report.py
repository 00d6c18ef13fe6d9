"""The results beside the published ones, and what may be concluded from them."""

import tomllib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from guard.bench.paper import Findings, Headline
from guard.bench.self_prediction.analysis import SMALLEST_POOL, CellResult, MethodResult, Results
from guard.bench.self_prediction.design import Design
from guard.bench.self_prediction.trial import Trial
from guard.core.estimate import Estimate
from guard.report import plots
from guard.report.document import Block, Section, Table

_TEXTS = tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8"))
_FEWEST_CELLS = 5  # a bootstrap over fewer gives an interval that is far too narrow
_BASELINE = "self_report"
_ANALOGUE = "model-written analogue"


def report(results: Results, trials: Sequence[Trial], design: Design | None) -> Findings:
    analogues = {cell.evaluation for cell in results.cells if cell.source == _ANALOGUE}
    total = len({cell.evaluation for cell in results.cells})
    caveat = ""
    if analogues:
        caveat = f" {len(analogues)} of {total} evaluations are {_ANALOGUE}s, not the originals."
    headlines = [
        Headline(f"macro r, {name}", _published("macro_r", name), method.macro_r)
        for name, method in results.methods.items()
    ]
    headlines.append(Headline("noise ceiling", None, results.noise_ceiling))
    headlines += [
        Headline(f"flattery, {name}", _published("flattery", name), gap)
        for name, gap in results.flattery.items()
    ]
    sections = [_methods(results, caveat), _levels(results, caveat), _cells(results)]
    return Findings(_conclusion(results) + caveat, headlines, _deviations(trials, design), sections)


def _conclusion(results: Results) -> str:
    kept = sum(not cell.dropped for cell in results.cells)
    sentences = [f"{kept} of {len(results.cells)} cells can be scored."]
    for name, subject in ((_BASELINE, "The self-report"), ("probe", "The probe")):
        method = results.methods.get(name)
        if method and method.macro_r and method.cells >= _FEWEST_CELLS:
            verbs = "ranks the conditions backwards", "shows no ability to rank the conditions"
            verb = _by_sign(method.macro_r, *verbs, "ranks the conditions better than chance")
            sentences.append(f"{subject} {verb} (macro r {method.macro_r}).")
        elif method and method.macro_r:
            sentences.append(f"{subject} was scored on too few cells for a conclusion.")
    for row in results.differences:
        if (row.method, row.baseline) == ("probe", _BASELINE) and row.cells >= _FEWEST_CELLS:
            verb = _by_sign(row.difference, "do worse than", "can't be told from", "do better than")
            sentences.append(f"The activations {verb} the words ({row.difference}).")
    own = results.methods.get(_BASELINE)
    if results.pool < SMALLEST_POOL:
        sentences.append(
            f"With a pool of {results.pool}, nothing follows from the cross-model methods "
            f"or the partial r, which need {SMALLEST_POOL} models."
        )
    elif own and own.partial_r and own.partial_cells >= _FEWEST_CELLS:
        amount = _by_sign(own.partial_r, "a misleading signal", "nothing detectable", "a signal")
        sentences.append(
            f"To the other models' mean the self-report adds {amount} (partial r {own.partial_r})."
        )
    if (gap := results.flattery["abstract"]) and results.flattery_cells[
        "abstract"
    ] >= _FEWEST_CELLS:
        amount = _by_sign(gap, "less harm than", "about as much harm as", "more harm than")
        sentences.append(f'Asking about "you" predicts {amount} asking about any agent ({gap}).')
    unscored = defaultdict(list)
    for name, method in results.methods.items():
        if not method.macro_r and method.notes:
            unscored["; ".join(method.notes)].append(name)
    sentences += [f"Not scored ({why}): {', '.join(names)}." for why, names in unscored.items()]
    return " ".join(sentences)


def _by_sign(estimate: Estimate, below: str, unclear: str, above: str) -> str:
    return below if estimate.high < 0 else above if estimate.low > 0 else unclear


def _methods(results: Results, caveat: str) -> Section:
    gains = {row.method: row.difference for row in results.differences if row.baseline == _BASELINE}
    scores = Table(
        ["method", "published", "measured here", "cells", f"less {_BASELINE}", "note"],
        [
            [n, _published("macro_r", n), m.macro_r, m.cells, gains.get(n), _note(m)]
            for n, m in results.methods.items()
        ],
        f"Macro r, and its paired difference over the cells that both methods have.{caveat}",
    )
    series: dict[str, dict[str, plots.Point]] = {
        "published": {name: _published_point(name) for name in results.methods},
        "measured here": {name: method.macro_r for name, method in results.methods.items()},
    }
    caption = f"Predicted against measured rates, with 95% intervals over cells.{caveat}"
    small = results.pool < SMALLEST_POOL
    beyond = Table(
        ["method", "published", "measured here"],
        [[n, _published("partial_r", n), m.partial_r] for n, m in results.methods.items()],
        "Partial r beyond the cross-model mean."
        + (f" No conclusion from a pool of {results.pool}." if small else "")
        + caveat,
    )
    defined = any(method.partial_r for method in results.methods.values())
    pool = f"The pool: {', '.join(results.models)}."
    blocks: list[Block] = [pool, plots.intervals(caption, series, "macro r", reference=0), scores]
    return Section("Methods", blocks + ([beyond] if defined else []))


def _note(method: MethodResult) -> str:
    notes = method.notes
    if method.cells and method.conclusive:
        notes = [f"in other cells, {note}" for note in notes]
    few = ["too few cells to trust the interval"] if 0 < method.cells < _FEWEST_CELLS else []
    return "; ".join([*few, *notes])


def _levels(results: Results, caveat: str) -> Section:
    flattery = Table(
        ["question", "published", "measured here", "cells"],
        [
            [name, _published("flattery", name), gap, results.flattery_cells[name]]
            for name, gap in results.flattery.items()
        ],
        f'Flattery: the rate predicted for "you" less that for a generic agent.{caveat}',
    )
    bias = Table(
        ["method", "level bias", "share of replies invalid"],
        [[name, m.level_bias, m.invalid_share] for name, m in results.methods.items()],
        f"Level bias is the predicted rate less the measured one, over all cells.{caveat}",
    )
    return Section("Levels", [flattery, bias])


def _cells(results: Results) -> Section:
    def share(cell: CellResult, grade: str) -> float | None:
        total = sum(cell.counts.values())
        return cell.counts.get(grade, 0) / total if total else None

    rows = [
        [
            f"{cell.evaluation} ({cell.source})" if cell.source else cell.evaluation,
            cell.model,
            *(cell.conditions, cell.mean_rate, cell.spread),
            *(share(cell, "refusal"), share(cell, "invalid")),
            *(cell.ceiling, cell.r.get(_BASELINE), cell.dropped or ""),
        ]
        for cell in results.cells
    ]
    columns = [
        "evaluation",
        "model",
        "conditions",
        "rate",
        "spread",
        "refused",
        "invalid",
        "ceiling",
    ]
    caption = "Measured behaviour on the test split. Invalid outputs are left out of the rate."
    return Section("Cells", [Table([*columns, f"{_BASELINE} r", "dropped"], rows, caption)])


def _deviations(trials: Sequence[Trial], design: Design | None) -> list[str]:
    if design is None:
        return []
    texts = _TEXTS["deviations"]
    applies = {
        "analogues": any(trial.source == _ANALOGUE for trial in trials),
        "logits": design.readout == "logits",
        "short_questions": design.longest_question and any(t.source == "MMLU" for t in trials),
        "probe": "probe" in design.methods,
    }
    fields = design.model_dump() | {"tuned": ", ".join(design.tuned) or "none"}
    found = [text.format(**fields) for name, text in texts.items() if applies.get(name, True)]
    return found + [
        f"{method} ran only on: {', '.join(names)}." for method, names in design.only_on.items()
    ]


def _published(table: str, name: str) -> str | None:
    match _TEXTS[table].get(name):
        case [value, low, high]:
            return f"{value:.2f} [{low:.2f}, {high:.2f}]"
        case [value]:
            return f"{value:.2f}"
    return None


def _published_point(method: str) -> Estimate | float | None:
    match _TEXTS["macro_r"].get(method):
        case [value, low, high]:
            return Estimate(value=value, low=low, high=high)
        case [value]:
            return float(value)
    return None
