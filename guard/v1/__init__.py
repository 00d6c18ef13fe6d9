"""Stubs generated from proto/guard/v1/guard.proto by `make stubs`."""
