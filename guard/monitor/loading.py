"""From settings to a monitor that has passed its self-test."""

import asyncio
import logging

import numpy as np

from guard.core.config import MonitorSettings
from guard.core.errors import GuardError
from guard.core.intervention import Intervention
from guard.engines.checkpoint import Checkpoint
from guard.engines.loading import load_engine
from guard.engines.protocol import Engine, Use
from guard.monitor.monitor import Monitor
from guard.monitor.panel import Panel
from guard.signals.bundle import Bundle, bundle_for
from guard.signals.reference import (
    asking,
    audit_prompts,
    drift,
    reference_activations,
    with_reference,
)

log = logging.getLogger(__name__)

# Above what bfloat16 and int8 do to the same weights. The drift alert uses the same figure.
DRIFT_LIMIT = 0.05


async def load_monitor(settings: MonitorSettings) -> Monitor:
    # Whatever can be refused is refused before the weights are read.
    drill = Intervention.parse(settings.drill) if settings.drill else None
    checkpoint = await asyncio.to_thread(Checkpoint.open, settings)
    model = checkpoint.identity
    bundle = bundle_for(model, settings.bundle)
    if drill and drill.layer >= model.layers:
        raise GuardError(f"drill {drill}: {model.name} has layers 0 to {model.layers - 1}")
    engine = await load_engine(settings, checkpoint)
    try:
        panel = await load_panel(engine, settings, bundle)
        return Monitor(engine, panel, drill and await with_reference(engine, drill))
    except BaseException:
        await engine.close()
        raise


async def load_panel(
    engine: Engine, settings: MonitorSettings, bundle: Bundle | None = None
) -> Panel:
    """A panel whose taps are seen to work. To reload, assign one to `Monitor.panel`."""
    bundle = bundle or await asyncio.to_thread(bundle_for, engine.info.model, settings.bundle)
    panel = await asyncio.to_thread(Panel, bundle, engine.info, settings)
    async with engine.open(asking(audit_prompts()[0]), panel.taps, use=Use.READ) as run:
        projected = (await run.read_prompt()).values
    if not len(projected) or not np.isfinite(projected).all():
        raise GuardError(f"the {engine.info.engine} engine's taps yield nothing, so it can't guard")
    if (moved := await measure_drift(engine, bundle)) > DRIFT_LIMIT:
        log.warning(
            "the model's activations lie %.0f%% from the bundle's reference: its weights or "
            "adapter are not the ones that the bundle was trained on",
            100 * moved,
        )
    return panel


async def measure_drift(engine: Engine, bundle: Bundle) -> float:
    """NaN for a bundle that has no reference activations."""
    if not (prompts := bundle.manifest.reference_prompts):
        return float("nan")
    return drift(bundle.weights["reference"], await reference_activations(engine, prompts))
