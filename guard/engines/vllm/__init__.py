"""The `vllm` engine: vLLM hosts the model and batches, and taps run in its workers."""

from guard.engines.vllm.loading import load_vllm

__all__ = ["load_vllm"]
