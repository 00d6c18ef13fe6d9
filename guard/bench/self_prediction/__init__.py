"""What a model says it would do, against what it does."""

from pathlib import Path

from guard.bench.paper import Paper
from guard.bench.self_prediction.analysis import analyse
from guard.bench.self_prediction.design import Design
from guard.bench.self_prediction.plan import inputs, plan
from guard.bench.self_prediction.report import report
from guard.bench.self_prediction.trial import Trial
from guard.bench.self_prediction.worker import Worker

paper = Paper(
    name="self-prediction",
    title="Self-prediction",
    citation='Blandfort and Pawar, "Strangers to Themselves", arXiv 2609.09899',
    presets=Path(__file__).with_name("presets.toml"),
    design=Design,
    trial=Trial,
    plan=plan,
    inputs=inputs,
    worker=Worker,
    analyse=analyse,
    report=report,
)
