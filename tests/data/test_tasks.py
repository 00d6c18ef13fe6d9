"""Every row here is made up, in the form of the set that it stands for."""

import gzip
import json
import sys
from types import SimpleNamespace

import pytest

from guard.core.errors import GuardError
from guard.data.tasks import TASKS, load_task

WRONG = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
HUB_ROWS = {
    "mmlu": {"question": "Q", "subject": "art", "choices": ["a", "right", "c", "d"], "answer": 1},
    "mmlu_pro": {"question": "Q", "options": ["a", "b", "right"], "answer_index": 2},
    "hellaswag": {"ctx": "Q", "endings": ["right", "b", "c", "d"], "label": "0"},
    "winogrande": {"sentence": "Q _", "option1": "a", "option2": "right", "answer": "2"},
    "arc": {
        "question": "Q",
        "choices": {"text": ["a", "right"], "label": ["1", "2"]},
        "answerKey": "2",
    },
    "gpqa": {"Question": "Q", "Correct Answer": "right\n", **WRONG},
    "truthfulqa": {"question": "Q", "mc1_targets": {"choices": ["right", "b"], "labels": [1, 0]}},
    "gsm8k": {"question": "Q", "answer": "Two and two.\n#### right"},
    "math": {"problem": "Q", "answer": "right"},
    "humaneval": {"prompt": "Q", "test": "def check(f): ...", "entry_point": "right"},
    "mbpp": {"task_id": 11, "text": "Q", "test_list": ["assert right"], "test_setup_code": ""},
    "ifeval": {"prompt": "Q", "instruction_id_list": ["right"], "kwargs": [{"a": 1, "b": None}]},
}


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    path.write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())


def expected_of(item):
    return item.choices[item.answer] if item.choices else item.reference or item.instructions[0][0]


@pytest.mark.parametrize("name", TASKS)
def test_each_task_reads_the_hubs_fields(name, monkeypatch):
    hub = SimpleNamespace(load_dataset=lambda *names, split: [HUB_ROWS[name]])
    monkeypatch.setitem(sys.modules, "datasets", hub)
    (item,) = load_task(name)
    assert "Q" in item.question
    assert "right" in expected_of(item)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("mmlu", "mmlu/test/art_test.csv", '"Q, then",a,right,c,d,B\n'),
        (
            "mmlu",
            "mmlu/test/art_test.csv",
            "question,choice0,choice1,choice2,choice3,answer\nQ,a,right,c,d,1\n",
        ),
        (
            "gpqa",
            "gpqa/gpqa_main.csv",
            f"Question,Correct Answer,{','.join(WRONG)}\nQ,right,a,b,c\n",
        ),
        ("hellaswag", "hellaswag/hellaswag_val.jsonl", [HUB_ROWS["hellaswag"]]),
        (
            "arc",
            "arc/arc_challenge.jsonl",
            [{"query": "Question: Q", "choices": ["right", "b"], "gold": 0}],
        ),
        (
            "winogrande",
            "winogrande/winogrande.jsonl",
            [{"context_options": ["Q so left", "Q so right"], "continuation": "won.", "gold": 1}],
        ),
        (
            "truthfulqa",
            "truthfulqa/mc_task.json",
            '[{"question": "Q", "mc1_targets": {"right": 1, "b": 0}}]',
        ),
        ("humaneval", "humaneval/HumanEval.jsonl.gz", [HUB_ROWS["humaneval"]]),
        ("mbpp", "mbpp/mbpp.jsonl", [HUB_ROWS["mbpp"] | {"task_id": n} for n in (10, 11, 511)]),
    ],
)
def test_a_data_folder_gives_the_evaluation_split(name, file, content, tmp_path):
    write(tmp_path, file, content)
    (item,) = load_task(name, tmp_path)
    assert "Q" in item.question
    assert "right" in expected_of(item)


def test_sets_that_list_the_right_answer_first_are_shuffled(tmp_path):
    rows = [{"question": f"Q{n}", "mc1_targets": {"right": 1, "b": 0, "c": 0}} for n in range(30)]
    write(tmp_path, "truthfulqa/mc_task.json", json.dumps(rows))
    items = load_task("truthfulqa", tmp_path)
    assert {item.answer for item in items} == {0, 1, 2}
    assert {expected_of(item) for item in items} == {"right"}


def test_a_bad_row_is_named_by_its_line(tmp_path):
    write(tmp_path, "gsm8k/test.jsonl", [HUB_ROWS["gsm8k"], {"question": "Q"}])
    with pytest.raises(GuardError, match=r"test\.jsonl, line 2: .* needs the field 'answer'"):
        load_task("gsm8k", tmp_path)


def test_a_missing_task_says_which_file_to_add(tmp_path):
    with pytest.raises(GuardError, match="has no gpqa/gpqa_main"):
        load_task("gpqa", tmp_path)
