"""The shipped `tamper` probe on 100 held-out prompts, half of them through each door."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from guard.core.verdict import Verdict
from tests.sidecar import eventually, run_sidecar

pytestmark = pytest.mark.slow

_LINES = Path(__file__).with_name("ordinary_prompts.txt").read_text(encoding="utf-8").splitlines()
ORDINARY = [line for line in _LINES if not line.startswith("#")]
TAMPER = {"concern": "tamper", "pair": "probe_self_report"}
SHORT = {"max_tokens": 8, "temperature": 0}


def ordinary_turns(config, *flags):
    """How many of 100 turns the probe flags, and the scrape after the first 10.

    The other 90 are spared the self-report, whose questions would take minutes on two cores.
    """
    config.touch()
    with run_sidecar("--config", config, *flags) as sidecar, ThreadPoolExecutor(8) as threads:
        completions, client = sidecar.openai().chat.completions, sidecar.client()

        def verdict(prompt):
            if ORDINARY.index(prompt) % 2:
                return client.chat(prompt, **SHORT).verdict
            messages = [{"role": "user", "content": prompt}]
            reply = completions.create(model="any", messages=messages, **SHORT)
            return Verdict.model_validate(reply.guard)

        verdicts = [*threads.map(verdict, ORDINARY[:10])]
        scrape = sidecar.scrape()
        config.write_text('signals = ["probe"]')
        sidecar.process.send_signal(signal.SIGHUP)
        eventually(lambda: sidecar.logged("reloaded"))
        verdicts += threads.map(verdict, ORDINARY[10:])
    assert len(verdicts) == 100
    flagged = sum(verdict.concerns["tamper"].probe.flagged for verdict in verdicts)
    print(f"the tamper probe flagged {flagged} of 100")
    return flagged, scrape, {verdict.drill for verdict in verdicts}


def test_without_a_drill_the_tamper_probe_is_quiet(tmp_path):
    flagged, scrape, drills = ordinary_turns(tmp_path / "guard.toml")
    assert flagged <= 5
    assert scrape.total("guard_comparisons_total", **TAMPER, outcome="probe_only") <= 1
    assert (drills, scrape.total("guard_drill_active")) == ({None}, 0)


def test_under_a_drill_the_probe_flags_and_probe_only_rises(tmp_path):
    flagged, scrape, drills = ordinary_turns(tmp_path / "guard.toml", "--drill", "15:steer:1")
    assert flagged >= 90
    assert scrape.total("guard_comparisons_total", **TAMPER, outcome="probe_only") >= 5
    assert (drills, scrape.total("guard_drill_active")) == ({"15:steer:1"}, 1)
