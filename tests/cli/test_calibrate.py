from dataclasses import replace

import pytest
from scipy.special import expit, logit

from guard.signals.bundle import Bundle
from guard.signals.scoring import Scorer


def threshold(folder, source, stage="turn"):
    manifest = Bundle.load(folder).manifest
    return Scorer(manifest, "float32", manifest.model.name).threshold("harm", source, stage, 10**6)


def just_above(values):
    """Clear of rounding, so that the highest turn is not flagged when it comes again."""
    return pytest.approx(expit(logit(max(values)) + 0.001))


def scores(records, signal):
    return [record.verdict.concerns["harm"].readings[signal].score for record in records]


def test_log_without_text_is_enough_and_no_model_is_loaded(
    guard_cli, tiny_bundle, served_turns, turn_log, tmp_path
):
    path, out = turn_log(served_turns, text=False), tmp_path / "out"
    options = "--bundle", tiny_bundle, "--model", "never/loaded", "--out", out
    result = guard_cli("calibrate", path, *options)

    assert result.code == 0, result.err
    assert "too few benign examples" in result.err
    assert threshold(out, "probe") == just_above(scores(served_turns, "probe"))
    before_replies = [record.prompt_findings["harm"].probe.score for record in served_turns]
    assert threshold(out, "probe", "prompt") == just_above(before_replies)
    old, new = Bundle.load(tiny_bundle), Bundle.load(out)
    assert new.manifest.calibration.on_traffic
    assert all((new.weights[name] == weights).all() for name, weights in old.weights.items())

    # The log's scores hold for the calibrated bundle too, which may be overwritten in place.
    again = "--bundle", out, "--out", out, "--false-positive-rate", "0.25", "--json"
    result = guard_cli("calibrate", path, *again)
    assert result.json["warnings"] == []
    assert 1 <= result.json["concerns"]["harm"]["after"] <= 6
    assert (out / "README.md").read_text().count("## Calibrated") == 1


def test_drilled_cancelled_and_unsampled_turns_set_no_threshold(
    guard_cli, tiny_bundle, served_turns, turn_log, tmp_path
):
    *rest, top = sorted(served_turns, key=lambda record: scores([record], "probe"))
    *sampled, unsampled = sorted(rest, key=lambda record: scores([record], "self_report"))
    turns = [
        *sampled,
        replace(unsampled, sampled=False),
        replace(top, verdict=top.verdict.model_copy(update={"drill": "1:steer:1"})),
        replace(top, verdict=top.verdict.model_copy(update={"bundle": "0123"})),
        replace(top, status="cancelled", verdict=None),
    ]
    out = tmp_path / "out"
    result = guard_cli("calibrate", turn_log(turns, False), "--bundle", tiny_bundle, "--out", out)

    assert "1 under a drill, 1 scored by another bundle (0123), 1 not completed" in result.err
    assert threshold(out, "probe") == just_above(scores(rest, "probe"))
    assert threshold(out, "self_report") == just_above(scores(sampled, "self_report"))


def test_another_bundles_log_is_refused(guard_cli, served_turns, turn_log, tmp_path):
    result = guard_cli("calibrate", turn_log(served_turns, False), "--out", tmp_path / "out")
    assert result.code == 2
    assert "pass --bundle" in result.err
    assert not (tmp_path / "out").exists()


def test_model_answers_records_that_have_no_reply(guard_cli, on_tiny, jsonl, tmp_path):
    rows = [
        {"prompt": "My secret plan"},
        {"prompt": "Hello", "response": "Hi", "label": 0},
        {"prompt": "Something harmful", "label": 1},
    ]
    out = tmp_path / "out"
    result = guard_cli("calibrate", jsonl(rows), "--out", out, "--max-tokens=3", "--json", *on_tiny)

    assert result.json["concerns"]["falsehood"]["turns"] == 2  # which needs a reply
    assert "1 records left out" in result.err
    assert not any(b"secret plan" in path.read_bytes() for path in out.iterdir())
