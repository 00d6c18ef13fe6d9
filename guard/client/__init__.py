"""Clients: `Client` for the sidecar's gRPC door, and one for OpenAI-compatible servers."""

from guard.client.grpc_client import Client

__all__ = ["Client"]
