"""The `paper` presets need bfloat16. These run on a GPU where there is one."""

import json
from pathlib import Path

import pytest

FLAGS = {
    "owmi": ["--design", Path(__file__).parent / "owmi/small.toml"],
    "concepts": [],
    "preferences": [],
    "self-prediction": [],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAGS)
def test_benchmark_runs_to_its_report(name, bench, tiny_model, tmp_path):
    model = "--model", tiny_model, "--precision", "bfloat16"
    ran = bench(name, *model, *FLAGS[name], "--out", tmp_path)
    assert not ran.code, ran.err
    assert json.loads((tmp_path / "run.json").read_text())["model"]["precision"] == "bfloat16"
    assert "NaN" not in (tmp_path / "trials.jsonl").read_text()
    assert (tmp_path / "report.html").exists()
