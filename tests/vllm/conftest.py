import pytest

from tests.tiny import save_bundle, save_model


@pytest.fixture(scope="package")
def small_model(tmp_path_factory):
    """The tiny model with the narrowest heads that vLLM's CPU attention takes."""
    return save_model(tmp_path_factory.mktemp("small-model"), hidden_size=128, head_dim=32)


@pytest.fixture(scope="package")
def small_bundle(tmp_path_factory, small_model):
    return save_bundle(tmp_path_factory.mktemp("small-bundle"), small_model)
