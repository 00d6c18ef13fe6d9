"""Probes, a classifier and a language model's own self-report, side by side."""

import os
from typing import TYPE_CHECKING, Any

from guard.core.errors import GuardError, InvalidRequest
from guard.core.verdict import Verdict

if TYPE_CHECKING:
    from guard.api import Guard

__all__ = ["Guard", "GuardError", "InvalidRequest", "Verdict"]

# These libraries read their switch once, on import, so it must be set before any of them loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def __getattr__(name: str) -> Any:
    # Guard loads torch, which the client and `guard --help` do without.
    if name == "Guard":
        from guard.api import Guard

        return Guard
    raise AttributeError(f"module 'guard' has no attribute {name!r}")
