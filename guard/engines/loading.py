"""From settings to a running engine."""

import asyncio

import torch

from guard.core.config import ModelSettings
from guard.engines.batching import BatchingBackend
from guard.engines.checkpoint import Checkpoint, choose_device
from guard.engines.hosted import HostedEngine
from guard.engines.runner import Runner
from guard.engines.torch_runner import torch_runner


async def load_engine(
    settings: ModelSettings, checkpoint: Checkpoint | None = None
) -> HostedEngine:
    checkpoint = checkpoint or await asyncio.to_thread(Checkpoint.open, settings)
    if settings.engine == "vllm":
        from guard.engines.vllm import load_vllm

        return HostedEngine(checkpoint, await load_vllm(checkpoint, settings), settings)
    runner = await asyncio.to_thread(_load_runner, settings, checkpoint)
    return HostedEngine(checkpoint, BatchingBackend(runner, checkpoint, settings), settings)


def _load_runner(settings: ModelSettings, checkpoint: Checkpoint) -> Runner:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    return torch_runner(checkpoint.load_model(settings.precision, choose_device(settings.device)))
