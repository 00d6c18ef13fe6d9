import pytest

from guard.core.config import MonitorSettings
from guard.engines.loading import load_engine
from guard.monitor.loading import load_panel
from guard.monitor.monitor import Monitor
from tests.tiny import CHANCE, save_bundle


@pytest.fixture(scope="package")
async def tiny_engine(tiny_model):
    engine = await load_engine(MonitorSettings(model=str(tiny_model), engine="torch"))
    yield engine
    await engine.close()


@pytest.fixture
def monitor_with(tiny_engine, tiny_model, tmp_path):
    """Make a monitor on the tiny model. Its `records` are what its subscribers got."""

    async def make(thresholds=None, validation=CHANCE, drill=None, **settings):
        bundle = save_bundle(tmp_path / "bundle", tiny_model, thresholds, validation)
        panel = await load_panel(tiny_engine, MonitorSettings(bundle=bundle, **settings))
        monitor = Monitor(tiny_engine, panel, drill)
        monitor.records = []
        monitor.subscribe(monitor.records.append)
        return monitor

    return make
