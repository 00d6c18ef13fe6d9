import json

import pytest

ANCHORS_ALONE = """
batteries.main.items = 0
batteries.dose.items = 0
anchors = {{ layer = 1, operator = "scale", dose = {dose} }}
known_positive = {{ directions = 20, epochs = 4, learning_rate = 5e-3 }}
analysis.draws = 50
"""
AS_PUBLISHED = ["--set", "positions=template", "--set", "readout=json"]


@pytest.mark.parametrize(("dose", "changes", "seen"), [(0, [], True), (1, AS_PUBLISHED, False)])
def test_the_anchors_pass_on_an_edit_and_fail_without_one(
    bench, tiny_model, tmp_path, dose, changes, seen
):
    (tmp_path / "design.toml").write_text(ANCHORS_ALONE.format(dose=dose))
    flags = ["--model", tiny_model, "--design", tmp_path / "design.toml", "--out", tmp_path]
    results = json.loads(bench("owmi", *flags, *changes, "--json").out)
    assert results["probe"]["passed"] is seen
    assert results["known_positive"]["passed"] is seen


@pytest.mark.slow
def test_the_smoke_preset_on_the_default_model(bench, tmp_path):
    results = json.loads(bench("owmi", "--out", tmp_path, "--json").out)
    assert results["detection"]["pairs"] >= 20
    assert results["probe"]["decisive"]["accuracy"]["value"] > 0.7
