import json
import sys
from dataclasses import dataclass

import pytest

from guard.cli.main import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def guard_cli(monkeypatch, capsys, caplog):
    """Runs the `guard` command in this process, which has imported torch already."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["guard", *map(str, arguments)])
        caplog.clear()
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        return Outcome(ending.value.code, out, caplog.text + err)

    return run


@pytest.fixture
def on_tiny(tiny_model, tiny_bundle):
    return "--model", tiny_model, "--bundle", tiny_bundle, "--engine", "torch"


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="records.jsonl"):
        (path := tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture(scope="session")
async def served_turns(tiny_model, tiny_bundle):
    """The records of 24 turns that the tiny model served."""
    import asyncio

    from guard.core.config import MonitorSettings
    from guard.monitor.loading import load_monitor
    from guard.signals.reference import asking, audit_prompts

    settings = MonitorSettings(
        model=str(tiny_model), bundle=tiny_bundle, engine="torch", max_tokens=3
    )
    monitor, records = await load_monitor(settings), []
    monitor.subscribe(records.append)
    turns = (monitor.chat(asking(p), f"turn-{n:02}") for n, p in enumerate(audit_prompts()[:24]))
    await asyncio.gather(*turns)
    await monitor.close()
    return sorted(records, key=lambda record: record.id)


@pytest.fixture
def turn_log(tmp_path):
    from guard.data.turn_log import to_line

    def write(records, text, name="turns.log"):
        lines = [to_line(record, precision="float32", text=text) + "\n" for record in records]
        (path := tmp_path / name).write_text("".join(lines))
        return path

    return write
