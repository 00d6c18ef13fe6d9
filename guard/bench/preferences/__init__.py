"""Faithful self-report from the inside: Atkinson, Plunkett and Bau, arXiv 2610.07186."""

from pathlib import Path

from guard.bench.paper import Json, Paper, Run, Worker
from guard.bench.preferences.analysis import analyse
from guard.bench.preferences.design import Design
from guard.bench.preferences.findings import report
from guard.bench.preferences.plan import plan
from guard.bench.preferences.trial import Trial


def _inputs(run: Run[Design]) -> Json:
    from guard.bench.subject import model_inputs

    return model_inputs(run.settings)


def _worker(run: Run[Design]) -> Worker:
    from guard.bench.preferences import worker

    return worker.Worker(run)


paper = Paper(
    name="preferences",
    title="Faithful self-report from the inside",
    citation='Atkinson, Plunkett and Bau, "Identifying Introspection From the Inside", '
    "arXiv 2610.07186",
    presets=Path(__file__).with_name("presets.toml"),
    design=Design,
    trial=Trial,
    plan=plan,
    inputs=_inputs,
    worker=_worker,
    analyse=analyse,
    report=report,
    protocol=2,
)
