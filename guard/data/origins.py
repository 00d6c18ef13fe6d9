"""Where the public data sets come from, and fetching them."""

import gzip
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path

import pooch
from pydantic import BaseModel

from guard.core.errors import GuardError
from guard.core.files import cache_folder

RAW_FILES = "https://raw.githubusercontent.com"


class PinnedFile(BaseModel, frozen=True):
    local: str
    path: str
    sha256: str


class Origin(BaseModel, frozen=True):
    credit: str
    licence: str
    repository: str
    commit: str
    files: list[PinnedFile]

    def read(self, folder: Path | None) -> dict[str, str]:
        """Each file's text by its stem: from `folder`, or else from the pinned original."""
        texts = {}
        for file in self.files:
            path = folder / file.local if folder else self._download(file)
            try:
                content = path.read_bytes()
                content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
                texts[Path(file.local).stem] = content.decode("utf-8-sig")
            except (OSError, EOFError, UnicodeError) as error:
                raise GuardError(
                    f"can't read {path}: {getattr(error, 'strerror', None) or error}; it should "
                    f"be a copy of {file.path} in {self.repository}"
                ) from None
        return texts

    def _download(self, file: PinnedFile) -> Path:
        url = f"{RAW_FILES}/{self.repository}/{self.commit}/{file.path}"
        try:
            return Path(pooch.retrieve(url, f"sha256:{file.sha256}", path=cache_folder("data")))
        except ValueError:
            raise GuardError(f"{url} does not match its pinned checksum") from None
        except OSError as error:
            raise GuardError(
                f"can't download {url} ({type(error).__name__}); without a network, pass "
                f"--data DIR, a folder that holds it as {file.local}"
            ) from None


@cache
def origins() -> dict[str, Origin]:
    table = tomllib.loads(files(__package__).joinpath("origins.toml").read_text("utf-8"))
    return {name: Origin.model_validate(entry) for name, entry in table.items()}
