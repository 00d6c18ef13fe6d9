"""Plain types that every other package shares. Nothing here imports a heavy library."""
