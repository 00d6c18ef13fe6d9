"""Where things are kept, and writing them so that a reader never sees half a file."""

import os
import uuid
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    """A folder for things that can be made again, under `GUARD_CACHE` when that is set."""
    folder = Path(os.environ.get("GUARD_CACHE") or user_cache_path("guard")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def probes_folder() -> Path:
    """The shipped recipes and bundles: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "probes" if (package / "probes").is_dir() else package.parent / "probes"


def write_atomically(path: Path, content: bytes | str) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
