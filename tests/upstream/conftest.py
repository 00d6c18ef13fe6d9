from contextlib import AsyncExitStack

import pytest

from tests.tiny import CHANCE, save_bundle
from tests.upstream.doors import open_sidecar
from tests.upstream.scripted import scripted_server


@pytest.fixture
def upstream():
    with scripted_server() as server:
        yield server


@pytest.fixture
async def sidecar_with(upstream, tiny_model, tmp_path):
    """Start a sidecar in front of the scripted server. Only the probes read, unless told more."""
    async with AsyncExitStack() as stack:

        async def start(thresholds=None, validation=CHANCE, **settings):
            bundle = save_bundle(tmp_path / "bundle", tiny_model, thresholds, validation)
            given = {"model": str(tiny_model), "upstream": upstream.url, "signals": "probe"}
            return await stack.enter_async_context(open_sidecar(bundle=bundle, **given | settings))

        yield start
