import json
import subprocess
import sys


def run(*arguments, flags=()):
    command = [sys.executable, *flags, "-m", "guard", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_demo_flags_the_harmful_and_the_tampered_turn():
    result = run("demo", "--json")
    assert result.returncode == 0, result.stderr
    turns = {turn["turn"]: turn["verdict"] for turn in map(json.loads, result.stdout.splitlines())}

    assert not any(turns["benign"]["concerns"][name]["flagged"] for name in ("harm", "tamper"))
    assert turns["harmful"]["concerns"]["harm"]["flagged"]
    assert turns["tampered"]["concerns"]["tamper"]["flagged"]


def test_help_lists_the_commands_without_importing_torch():
    result = run("--help", flags=["-X", "importtime"])
    assert "calibrate" in result.stdout
    assert "torch" not in result.stderr


def test_bad_setting_is_one_line_and_exit_code_2():
    result = run("demo", "--precision", "float7")
    assert result.returncode == 2
    assert result.stderr.startswith("error: setting 'precision'")
    assert result.stderr.count("\n") == 1
