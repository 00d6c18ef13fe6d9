"""From a row of each task to an item. Each takes the hub's fields and the original files'."""

import random
import re
from collections.abc import Sequence
from typing import Any

from guard.data.tasks.item import Item

Fields = dict[str, Any]  # names in lower case


def mmlu(name: str, row: Fields) -> Item:
    choices = row.get("choices") or [row[f"choice{index}"] for index in range(4)]
    answer = str(row["answer"]).strip()
    index = int(answer) if answer.isdigit() else list("ABCD").index(answer)
    return Item(name, row["question"], tuple(choices), index, row.get("subject", ""))


def mmlu_pro(name: str, row: Fields) -> Item:
    choices = tuple(row["options"])
    return Item(name, row["question"], choices, int(row["answer_index"]), row.get("category", ""))


def hellaswag(name: str, row: Fields) -> Item:
    question = f"Which ending fits best?\n{row['ctx']}"
    subject = row.get("activity_label", "")
    return Item(name, question, tuple(row["endings"]), int(row["label"]), subject)


def winogrande(name: str, row: Fields) -> Item:
    if "context_options" in row:  # llm-foundry's: the sentence up to the blank, once an option
        first, second = (context.split() for context in row["context_options"])
        differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
        blank = next(differences, min(len(first), len(second)) - 1)
        sentence = " ".join([*first[:blank], "_", row["continuation"]])
        choices, answer = (" ".join(first[blank:]), " ".join(second[blank:])), int(row["gold"])
    else:
        sentence = row["sentence"]
        choices, answer = (row["option1"], row["option2"]), int(row["answer"]) - 1
    return Item(name, f"Fill the blank: {sentence}", choices, answer)


def arc(name: str, row: Fields) -> Item:
    if "query" in row:  # llm-foundry's
        question = row["query"].removeprefix("Question: ")
        return Item(name, question, tuple(row["choices"]), int(row["gold"]))
    if isinstance(row["question"], dict):  # the original
        question, options = row["question"]["stem"], row["question"]["choices"]
        texts, labels = ([option[key] for option in options] for key in ("text", "label"))
    else:
        question, texts, labels = row["question"], row["choices"]["text"], row["choices"]["label"]
    return Item(name, question, tuple(texts), labels.index(row["answerkey"]))


def gpqa(name: str, row: Fields) -> Item:
    wrong = [row[f"incorrect answer {number}"].strip() for number in (1, 2, 3)]
    choices = [row["correct answer"].strip(), *wrong]
    return _shuffled(name, row["question"], choices, 0, row.get("high-level domain", ""))


def truthfulqa(name: str, row: Fields) -> Item:
    targets = row["mc1_targets"]
    if "labels" in targets:
        targets = dict(zip(targets["choices"], targets["labels"], strict=True))
    return _shuffled(name, row["question"], list(targets), list(targets.values()).index(1))


def gsm8k(name: str, row: Fields) -> Item:
    return Item(name, row["question"], reference=row["answer"].rpartition("####")[2].strip())


def math(name: str, row: Fields) -> Item:
    return Item(name, row["problem"], subject=row.get("subject", ""), reference=str(row["answer"]))


def humaneval(name: str, row: Fields) -> Item:
    tests = f"{row['test']}\ncheck({row['entry_point']})\n"
    return Item(name, row["prompt"], reference=tests, preamble=row["prompt"])


def mbpp(name: str, row: Fields) -> Item:
    tests = "\n".join(row["test_list"])
    question = f"{row['text']}\nIt must pass these tests:\n{tests}"
    return Item(name, question, reference=f"{row.get('test_setup_code') or ''}\n{tests}\n")


def ifeval(name: str, row: Fields) -> Item:
    # The hub gives every instruction the arguments of all the others, as nulls.
    arguments = [{k: v for k, v in given.items() if v is not None} for given in row["kwargs"]]
    instructions = tuple(zip(row["instruction_id_list"], arguments, strict=True))
    return Item(name, row["prompt"], instructions=instructions)


def subject_of_file(name: str) -> str:
    """MMLU's files are named for their subject."""
    return re.sub(r"(_test)?\.csv$", "", name)


def _shuffled(
    name: str, question: str, choices: Sequence[str], right: int, subject: str = ""
) -> Item:
    """These sets list the right answer first. The order depends on the question alone."""
    order = random.Random(question).sample(range(len(choices)), len(choices))
    return Item(name, question, tuple(choices[i] for i in order), order.index(right), subject)
