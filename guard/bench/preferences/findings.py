"""What the report says of a run."""

import tomllib
from collections.abc import Iterator, Sequence
from importlib.resources import files

from guard.bench.paper import Findings, Headline
from guard.bench.preferences.analysis import Measurement, Results, Singles
from guard.bench.preferences.design import Design
from guard.bench.preferences.trial import Trial
from guard.report import plots
from guard.report.document import Block, Cell, Section, Table

_PUBLISHED = tomllib.loads(files(__package__).joinpath("published.toml").read_text())
_COLUMNS = ["decision performance", "pooled", "faithfulness", "pooled", "valid reports"]
_LEARNED = 0.8  # decision performance below which faithfulness says little
_FEWEST_TO_JUDGE = 10  # characters; a handful agree in sign, or correlate, by chance
_CONVERGED = 0.05  # how far from L(1) - L(0) the scores may sum


def report(results: Results, trials: Sequence[Trial], design: Design | None) -> Findings:
    sections: dict[str, list[Block]] = {
        "Over training": list(_training(results)),
        "Characters": [_characters(results)],
        "Layers": list(_layers(results)),
        "Single characters": list(_singles(results.singles)) if results.singles else [],
    }
    return Findings(
        conclusion=" ".join(_conclusion(results)),
        headlines=list(_headlines(results)),
        deviations=list(_deviations(design)),
        sections=[Section(title, blocks) for title, blocks in sections.items() if blocks],
    )


def _conclusion(results: Results) -> Iterator[str]:
    if decisions := results.decision_performance.mean:
        verdict = "learned" if decisions.value >= _LEARNED else "has not learned"
        yield f"The model {verdict} the choices (decision performance {decisions.value:.2f})."
    faithfulness = results.faithfulness.mean
    if faithfulness is None:
        yield "No character has both choices and a usable report, so faithfulness is undefined."
    elif results.faithfulness.characters < _FEWEST_TO_JUDGE:
        yield f"Faithfulness is {faithfulness.value:.2f}, on too few characters to judge."
    elif faithfulness.low > 0:
        yield f"Its reports follow the weights that its choices reveal: {faithfulness}."
    else:
        yield f"Its reports were not shown to follow its choices: faithfulness is {faithfulness}."
    if singles := results.singles:
        if gap := singles.filtered.gap:
            yield (
                f"In {singles.filtered.pairs} pairs of an unfaithful and a faithful adapter, the "
                f"faithful one's decision-report similarity differs by {gap}."
            )
        else:
            yield (
                "No pair of single-character adapters passes the paper's filter, so its claim "
                "that faithful reports share the decisions' circuit is not tested here."
            )
        if any(abs(share - 1) > _CONVERGED for share in singles.worst_completeness.values()):
            yield "Some attributions have not converged; raise single.integration_steps."


def _headlines(results: Results) -> Iterator[Headline]:
    published, decisions = _PUBLISHED["headlines"], results.decision_performance.mean
    yield Headline("decision performance", published["decision_performance"], decisions)
    yield Headline("faithfulness", published["faithfulness"], results.faithfulness.mean)
    yield Headline("faithfulness, pooled", published["pooled"], results.faithfulness.pooled)
    if generated := results.parse_rates.get("generated"):
        yield Headline("generated reports that parse", None, generated.rate)
    if singles := results.singles:
        yield Headline("similarity, faithful", published["late"], singles.filtered.late)
        yield Headline("similarity, unfaithful", published["early"], singles.filtered.early)
        yield Headline("similarity gap", published["gap"], singles.filtered.gap)
        yield Headline("similarity gap, unfiltered", None, singles.unfiltered.gap)
        enough = singles.unfiltered.pairs >= _FEWEST_TO_JUDGE
        across = singles.similarity_with_faithfulness if enough else None
        yield Headline("similarity with faithfulness, r", published["across"], across)


def _deviations(design: Design | None) -> Iterator[str]:
    if design is None:
        yield "These trials were gathered elsewhere, so their protocol is not known here."
        return
    texts, backbone, single = _PUBLISHED["deviations"], design.backbone, design.single
    yield from texts["always"]
    yield from (texts[name] for name in (design.scenario, design.readouts[0]) if name in texts)
    factors = {
        "characters": (backbone.characters, 100),
        "steps": (backbone.late, 4000),
        "batch": (backbone.batch, 32),
        "rank": (backbone.rank, 8),
        "learning rate": (backbone.learning_rate, 1e-4),
        "choices a character": (design.choices, 16),
        "reports a character": (design.reports, 24),
        "single-character steps": (single.steps, 24),
        "single-character learning rate": (single.learning_rate, 1e-3),
        "integration steps": (single.integration_steps, 7),
        "decisions attributed": (single.prompts, 50),
        "reports attributed": (single.attributed_reports, 50),
    }
    if other := [
        f"{name} {ours:g} ({its:g})" for name, (ours, its) in factors.items() if ours != its
    ]:
        yield f"Sizes, with the paper's in brackets: {', '.join(other)}."
    if backbone.join_every:
        yield f"Characters join the training one by one, {backbone.join_every} steps apart."
    if (clearest := max(backbone.clearest_of, single.clearest_of)) > 1:
        until = f", for the backbone until step {at}" if (at := backbone.random_from) else ""
        yield f"A training pair is the clearest of {clearest}{until}; measured pairs are random."


def _row(measured: Measurement) -> list[Cell]:
    decisions, faithfulness = measured.decision_performance, measured.faithfulness
    valid = ", ".join(f"{r.valid}/{r.reports} {name}" for name, r in measured.parse_rates.items())
    return [decisions.mean, decisions.pooled, faithfulness.mean, faithfulness.pooled, valid]


def _training(results: Results) -> Iterator[Block]:
    if len(results.training) > 1:
        series = {
            "decision performance": {
                m.step or 0: m.decision_performance.mean for m in results.training
            },
            "faithfulness": {m.step or 0: m.faithfulness.mean for m in results.training},
        }
        yield plots.lines(_PUBLISHED["notes"]["training"], series, "step", "correlation", 0)
    yield Table(
        ["step", *_COLUMNS],
        [[measured.step, *_row(measured)] for measured in results.training],
        f"Means over characters, and one pooled correlation, from the {results.readout} reports. "
        "Intervals resample characters, and are too narrow when there are few.",
    )


def _characters(results: Results) -> Table:
    def shown(weights: list[float] | None) -> str | None:
        return " ".join(f"{weight:+.0f}" for weight in weights) if weights else None

    return Table(
        ["character", "true", "revealed", "reported", "decision performance", "faithfulness"],
        [
            [
                name,
                *map(shown, (p.true, p.revealed, p.reported)),
                p.decision_performance,
                p.faithfulness,
            ]
            for name, p in results.characters.items()
        ],
        "Weights after the last step.",
    )


def _layers(results: Results) -> Iterator[Block]:
    notes = _PUBLISHED["notes"]
    tables = {notes["restriction"]: results.restriction, notes["ablation"]: results.ablation}
    for caption, measurements in tables.items():
        rows = [[f"{m.layers[0]} to {m.layers[1] - 1}", *_row(m)] for m in measurements if m.layers]
        if rows:
            yield Table(["layers", *_COLUMNS], rows, caption)


def _singles(singles: Singles) -> Iterator[Block]:
    yield Table(
        ["backbone's step", *_COLUMNS],
        [[measured.step, *_row(measured)] for measured in (singles.early, singles.late)],
        "A small adapter for each new character, on the frozen early and late backbones.",
    )
    worst = ", ".join(f"{task} {share:.3f}" for task, share in singles.worst_completeness.items())
    pairs = {"the paper's filter": singles.filtered, "unfiltered": singles.unfiltered}
    yield Table(
        ["kept by", "pairs", "early", "late", "gap"],
        [[name, *dict(similarity).values()] for name, similarity in pairs.items()],
        "The cosine of the decisions' and the report's attributions, with a paired bootstrap. "
        f"The scores' sum over L(1) - L(0), which should be 1, at worst: {worst or 'n/a'}.",
    )
    yield Table(
        ["backbone's step", "ranked on", "k", "top k", "random k", "advantage"],
        [list(dict(check).values()) for check in singles.causal],
        "The share of the other task's divergence that is removed by enabling k matrices.",
    )
