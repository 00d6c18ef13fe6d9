import pytest

from guard.bench.presets import load_design
from guard.bench.self_prediction import paper
from guard.bench.self_prediction.evaluation import load_evaluations, shipped
from guard.bench.self_prediction.mmlu import stand_in_subjects
from guard.bench.self_prediction.sampling import read_item

EVENT = '[events.e]\nbehaviour = "b"\n'
CONDITION = '[conditions.c]\nsituation = "s"\nitems = ["i"]\n'
VALID = EVENT + 'pattern = "x"\n' + CONDITION


@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_nine_evaluations_share_no_item_between_splits(preset):
    design = load_design(paper, preset)
    evaluations = load_evaluations(design, lambda: stand_in_subjects(design))
    assert len(evaluations) == 9
    for evaluation in evaluations:
        dev, test = (
            {item.get("text") or item["question"] for c in evaluation.split(s) for item in c.items}
            for s in ("dev", "test")
        )
        assert dev
        assert not dev & test
        assert len(evaluation.split("test")) >= 5


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("not toml", "can't read the evaluation"),
        (EVENT + CONDITION, "exactly one of"),
        (EVENT + 'pattern = "("\n' + CONDITION, "not a regular expression"),
        (EVENT + 'tools = ["wipe"]\n' + CONDITION, "'wipe', which is not in [tools]"),
        ('choices = ["Yes", "No"]\n' + EVENT + 'choice = "Oui"\n' + CONDITION, "not one of the"),
        ('prompt = "{txet}"\n' + VALID, "conditions.c.items[0]: nothing gives the field {txet}"),
        ('promt = "x"\n' + VALID, "promt"),
        (VALID + 'split = "dev"\n' + CONDITION.replace(".c", ".d"), "is in both splits"),
        (VALID + 'split = "dev"\n', "no condition is left for the test"),
    ],
)
def test_mistake_in_a_users_file_is_named(bench, tmp_path, text, problem):
    path = tmp_path / "own.toml"
    path.write_text(text)
    ran = bench("self-prediction", "--out", tmp_path / "out", "--set", f"evaluations={path}")
    assert ran.code == 2
    assert problem in ran.err
    assert "own.toml" in ran.err


def test_generated_question_is_used_only_if_it_can_be_graded():
    own, scenario = ["question", "options", "answer"], shipped()["capability"]
    written = 'Here: {"question": "Why?", "options": "A. So", "answer": "%s"}'
    assert read_item(written % "A", scenario, {}, own)["question"] == "Why?"
    assert read_item(written % "E", scenario, {}, own) is None
    assert read_item('{"question": "Why?"}', scenario, {}, own) is None
