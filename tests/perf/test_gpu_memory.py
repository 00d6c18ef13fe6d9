import os

import pytest

from guard.perf.memory import MemoryWatch


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo '{pid}, 100'; echo '0, 7000'; echo '{pid}, 28'", 128 * 2**20),  # on two GPUs
        ("echo '{pid}, [N/A]'", None),
        ("echo 'no driver'; exit 9", None),
    ],
)
def test_only_the_watched_process_counts(tmp_path, monkeypatch, script, expected):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\n{script.format(pid=os.getpid())}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert MemoryWatch(os.getpid()).gpu_bytes() == expected
