"""Seeds by name, so that a draw doesn't depend on which draws came before it."""

import hashlib
import json


def seed_of(*names: object) -> int:
    """A 63-bit seed for, say, `(design.seed, item, "direction")`."""
    digest = hashlib.sha256(json.dumps(names, default=str).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
