"""Injected thoughts: Macar et al., arXiv 2603.21396."""

from pathlib import Path

from guard.bench.concepts.analysis import analyse
from guard.bench.concepts.design import Design
from guard.bench.concepts.findings import report
from guard.bench.concepts.plan import plan
from guard.bench.concepts.trial import Trial
from guard.bench.paper import Json, Paper, Run, Worker


def _inputs(run: Run[Design]) -> Json:
    from guard.bench.concepts.worker import inputs

    return inputs(run)


def _worker(run: Run[Design]) -> Worker:
    from guard.bench.concepts import worker

    return worker.Worker(run)


paper = Paper(
    name="concepts",
    title="Injected thoughts",
    citation='Macar et al., "Mechanisms of Introspective Awareness", arXiv 2603.21396',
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
