"""The doors to the monitor: gRPC, HTTP, metrics and the turn log."""
